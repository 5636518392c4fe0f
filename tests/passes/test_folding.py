import sys

import numpy as np

import jitcore
from tests.graphs import fired, ops, rewrite
from tests.traps.kit import CASES, build, f32, i64, rand


def test_constant_inputs_fold_in_numpy_and_in_the_runtime():
    model = build(
        "(float[3] x) => (float[3] y) { a = Mul(w, w) b = Erf(a) y = Add(x, b) }", w=rand(3)
    )
    assert ops(rewrite(model, x=[(3,)]).model) == ["Add"]


def test_without_the_runtime_only_numpys_operators_fold_and_the_report_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = build(
        "(float[3] x) => (float[3] y) { a = Mul(w, w) b = Erf(a) y = Add(x, b) }", w=rand(3)
    )
    result = rewrite(model, x=[(3,)])
    assert ops(result.model) == ["Erf", "Add"]
    assert "only basic operators" in str(result.report)


def test_views_fold_without_the_runtime(monkeypatch):
    model = build(
        """(float[3,2] x) => (float[3,2] y) {
        a = Unsqueeze(w, axes) b = Flatten<axis = 3>(a) c = Squeeze(b) d = Reshape(c, shape)
        y = Add(x, d)
    }""",
        w=rand(2, 3),
        axes=i64([-1, 0]),
        shape=i64([-1, 2]),
    )
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert ops(rewrite(model, x=[(3, 2)]).model) == ["Add"]


def test_a_large_step_on_the_way_to_a_small_result_folds():
    model = build(
        """(float[1,1] x) => (float[1,1] y) {
        big = ConstantOfShape<value = float[1] {0.5}>(shape)
        total = ReduceSum(big)
        y = Add(x, total)
    }""",
        shape=i64([256, 256]),
    )
    assert ops(rewrite(model, x=[(1, 1)]).model) == ["Add"]


def test_slices_that_share_out_one_weight_fold():
    model = build(
        """(float[1,32] x) => (float[1,32] y) {
        a = Slice(w, zero, half)
        b = Slice(w, half, end)
        h = MatMul(x, a)
        y = MatMul(h, b)
    }""",
        w=rand(64, 32),
        zero=i64([0]),
        half=i64([32]),
        end=i64([64]),
    )
    result = rewrite(model, x=[(1, 32)]).model
    assert ops(result) == ["MatMul", "MatMul"]
    assert result.ByteSize() < model.ByteSize()


def test_a_folded_weight_keeps_its_name():
    model = build(
        "(float[1,32] x) => (float[1,16] y) { t = Transpose(w) y = MatMul(x, t) }", w=rand(16, 32)
    )
    assert [t.name for t in rewrite(model, x=[(1, 32)]).model.graph.initializer] == ["w"]


def test_known_elements_fold_and_dynamic_ones_stay():
    model = build(
        """(float[N,3] x) => (int64 rows, int64 columns) {
        s = Shape(x)
        rows = Gather(s, zero)
        columns = Gather(s, one)
    }""",
        zero=i64(0),
        one=i64(1),
    )
    assert ops(rewrite(model, x=[(2, 3), (5, 3)]).model) == ["Shape", "Gather"]


def test_folding_reaches_into_subgraphs():
    model = build(
        """(float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = t () => (float[3] a) { k = Exp(w) a = Add(x, k) },
                   else_branch = e () => (float[3] b) { b = Neg(w) }>
    }""",
        w=f32([1, 2, 3]),
    )
    assert ops(rewrite(model, x=[(3,), (3,)], c=[True, False]).model) == ["If", "Add"]


def test_decided_branch():
    result = rewrite(CASES["if_constant_condition"]()[0], x=[(2, 3)])
    assert "If" not in ops(result.model)
    assert "decided_branch" in fired(result)


def test_a_function_that_returns_its_input_does_not_rename_it():
    model = build(
        """(float[2] x) => (float[2] y, float[2] z) { y, z = local.Both(x) }
        <domain: "local", opset_import: ["": 18]>
        Both (v) => (same, negated) { same = Identity(v) negated = Neg(v) }""",
        domains={"local": 1},
    )
    result = rewrite(model, x=[(2,)]).model
    assert (sorted(ops(result)), len(result.functions)) == (["Identity", "Neg"], 0)


def test_functions_stay_where_inlining_would_grow_the_file():
    body = " ".join(f"v{i + 1} = Sin(v{i})" for i in range(30))
    calls = " ".join(f"x{i + 1} = local.Long(x{i})" for i in range(30))
    model = build(
        f"""(float[2] x0) => (float[2] x30) {{ {calls} }}
        <domain: "local", opset_import: ["": 18]> Long (v0) => (v30) {{ {body} }}""",
        domains={"local": 1},
    )
    assert rewrite(model, x0=[(2,)]).model.ByteSize() <= model.ByteSize()


def test_an_endless_constant_loop_is_not_run():
    model = build(
        """() => (float y) {
        y = Loop("", go, zero) <body = b (int64 i, bool c, float a) => (bool c2, float a2) {
            c2 = Identity(c)
            a2 = Neg(a) }>
    }""",
        go=np.True_,
        zero=f32(0),
    )
    assert "Loop" in ops(jitcore.optimize(model, verify=False).model)


def test_a_model_without_standard_operators_gains_none():
    model = build(
        "() => (float[3] y) { y = ai.onnx.ml.Binarizer(w) }", domains={"ai.onnx.ml": 1}, w=rand(3)
    )
    del model.opset_import[0]
    assert ops(rewrite(model).model) == ["Binarizer"]


def test_a_folded_integer_output_is_valid_in_opset_8():
    rewrite(build("(float[2,3] x) => (int64[2] y) { y = Shape(x) }", 8, 4), x=[(2, 3)])
