"""Small files that ask for the impossible."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper

import jitcore
from jitcore.runtime import Runtime
from tests.faults import kit
from tests.graphs import ops
from tests.traps.kit import build


def added(body, kind="float", **constants):
    """A model that adds the constant `q` to its input."""
    return build(f"({kind}[1] x) => ({kind}[1] y) {{ {body} y = Add(x, q) }}", **constants)


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod = 1>"])
@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize(("divisor", "folds"), [(-1, False), (0, False), (2, True)])
def test_a_division_without_a_result_stays(op, kind, divisor, folds):
    a, b = np.array([np.iinfo(kind).min], kind), np.array([divisor], kind)
    result = jitcore.optimize(added(f"q = {op}(a, b)", kind, a=a, b=b), verify=False)
    assert (op[:3] not in ops(result.model)) == folds


@pytest.fixture
def sessions(monkeypatch):
    """Where each session was asked to run, in order."""
    places, real = [], Runtime.session

    def session(runtime, model, **options):
        places.append("here" if options.get("in_process") else "worker")
        return real(runtime, model, **options)

    monkeypatch.setattr(Runtime, "session", session)
    return places


def test_small_safe_constants_start_no_process(sessions):
    body = "t = Tile(a, n) p = Pow(t, t) c = Cos(p) m = MatMul(c, c) q = Erf(m)"
    model = added(body, a=np.float32([1, 2]), n=np.int64([3]))
    result = jitcore.optimize(model, verify=False)
    assert (ops(result.model), result.report.rules_left_out) == (["Add"], {})
    assert set(sessions) == {"here"}


def loop(inner, start="z", name="q"):
    return f"""{name} = Loop(n, go, {start}) <body = {name}_body
        (int64 {name}_i, bool {name}_c, float[M] {name}_a) => (bool {name}_d, float[K] {name}_e) {{
            {name}_d = Identity({name}_c) {inner} }}>"""


def looping(body, turns):
    return added(body, n=np.int64(turns), go=np.True_, z=np.float32([1]))


def test_a_short_loop_folds_in_a_worker(sessions):
    result = jitcore.optimize(looping(loop("q_e = Add(q_a, q_a)"), 5), verify=False)
    assert ops(result.model) == ["Add"]
    assert onnx.numpy_helper.to_array(result.model.graph.initializer[0]) == 32
    assert sessions.count("worker") == 1


@kit.on_x86
@pytest.mark.slow
def test_crashes_inside_loops_are_not_repeated_without_end(sessions):
    body = "{0}_q = Div(lowest, divisor) {0}_e = Cast<to = 1>({0}_q)"
    loops = " ".join(loop(body.format(name), name=name) for name in "abcde")
    constants = {"n": np.int64(1), "go": np.True_, "z": np.float32([1])}
    model = added(
        f"{loops} q = Sum(a, b, c, d, e)", lowest=kit.LOWEST, divisor=np.int32([-1]), **constants
    )
    config = jitcore.Config(dead_code_elimination=False)
    assert ops(jitcore.optimize(model, config=config, verify=False).model).count("Loop") == 5
    assert sessions.count("worker") == 3


def functions(count, body, last="b = Sin(a)"):
    head = '<domain: "l", opset_import: ["": 18, "l": 1]>'
    bodies = [*(body.format(f"l.F{i + 1}") for i in range(count)), last]
    text = " ".join(f"{head} F{i} (c, a) => (b) {{ {each} }}" for i, each in enumerate(bodies))
    return build(
        f"(bool c, float[2] x) => (float[2] y) {{ y = l.F0(c, x) }} {text}", 18, 8, {"l": 1}
    )


def declared(**fields):
    model = added("q = ReduceSum(w)")
    model.graph.initializer.add(name="w", data_type=1, dims=[10**12], **fields)
    return model


def sparse():
    model = added("q = ReduceSum(w)")
    values, places = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("i", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [10**12]))
    return model


def nested(depth):
    text = "v0 = Neg(x)"
    for i in range(depth):
        text = f"""v{i + 1} = If(c) <then_branch = t () => (float[1] v{i}) {{ {text} }},
            else_branch = e () => (float[1] e{i}) {{ e{i} = Abs(x) }}>"""
    return build(f"(bool c, float[1] x) => (float[1] v{depth}) {{ {text} }}")


TWICE = "t = {0}(c, a) b = {0}(c, t)"
BRANCH = """b = If(c) <then_branch = t () => (float[2] u) {{ u = {0}(c, a) }},
    else_branch = e () => (float[2] v) {{ v = Neg(a) }}>"""
COUNTING = {"a": np.int64(0), "b": np.int64(2**40), "c": np.int64(1)}
# By name: the model, and a pattern for what is said of it.
CASES = {
    "nested subgraphs": (lambda: nested(31), "InvalidModel.*nested"),
    "declared size": (lambda: declared(raw_data=bytes(4)), "InvalidModel.*'w'"),
    "declared size on disk": (
        lambda: declared(data_location=1, external_data=[{"key": "location", "value": "w.bin"}]),
        "InvalidModel.*'w'",
    ),
    "sparse": (sparse, "cannot load|memory"),
    "huge range": (
        lambda: added("r = Range(a, b, c) q = ReduceSum(r)", "int64", **COUNTING),
        "Range.*memory",
    ),
    "huge fill": (
        lambda: added("f = ConstantOfShape(s) g = Sin(f) q = ReduceSum(g)", s=np.int64([2**40])),
        "ConstantOfShape.*memory",
    ),
    "doubling loop": (
        lambda: looping(loop("q_e = Concat<axis = 0>(q_a, q_a)"), 60),
        "Loop.*(memory|did not finish)",
    ),
    "nested loops": (
        lambda: looping(
            loop(
                loop(loop("s_e = Sin(s_a)", "r_a", "s") + "r_e = Neg(s)", "q_a", "r")
                + "q_e = Neg(r)"
            ),
            10_000,
        ),
        "Loop.*did not finish",
    ),
    "huge input": (
        lambda: build("(float[100000,100000] x) => (float[100000,100000] y) { y = Neg(x) }"),
        "67,108,864 elements",
    ),
    "huge activation": (
        lambda: added("e = Expand(x, s) q = ReduceSum(e)", s=np.int64([2**40])),
        "memory",
    ),
    "doubling functions": (lambda: functions(40, TWICE), "F0.*1,000,000 nodes"),
    "deep functions": (lambda: functions(400, BRANCH), "F0.*too deep to inline"),
    "recursion": (lambda: functions(2, TWICE, "b = l.F0(c, a)"), "InvalidModel.*calls itself"),
}

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
import jitcore
said = {}
for path in sys.argv[1:]:
    try:
        result = jitcore.optimize(path, path + ".out")
        record, nodes = result.report.verification, [node.op_type for node in result.model.graph]
        said[path] = f"{nodes} {record.reason} {result.report.notes}"
        assert not result.report.rules_left_out, result.report.rules_left_out
    except jitcore.JitcoreError as error:
        said[path] = repr(error)
print(json.dumps(said))
"""


@pytest.mark.slow
@kit.on_linux
def test_every_limit_holds_in_one_gigabyte_and_little_time(tmp_path, impatient, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread's buffers count against the cap
    (tmp_path / "w.bin").write_bytes(bytes(4))
    for name, (make, _) in CASES.items():
        (tmp_path / name).write_bytes(make().SerializeToString())
    said = json.loads(kit.finish(kit.start(CAPPED, *(tmp_path / name for name in CASES))))
    for name, (_, pattern) in CASES.items():
        assert re.search(pattern, said[str(tmp_path / name)]), name
