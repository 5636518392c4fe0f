import numpy as np
import onnx_ir as ir
import pytest

from jitcore.errors import VerificationError
from jitcore.findings.verification import Observed, Skipped
from jitcore.runtime import Runtime
from jitcore.samples import read_samples
from jitcore.verify.outputs import Output
from jitcore.verify.tolerance import Tolerance, beyond_rounding
from tests.verify.models import build, check, rand


def scaled(gain, type_name="float"):
    text = f"({type_name}[N,{len(gain)}] x) => ({type_name}[N,?] y) {{ y = Mul(x, gain) }}"
    return build(text, gain=gain)


@pytest.mark.parametrize(
    ("type_name", "dtype", "passes", "fails"),
    [("double", "f8", 1e-11, 1e-8), ("float", "f4", 1e-5, 1e-3), ("float16", "f2", 2e-3, 0.1)],
)
def test_each_type_has_its_tolerance(type_name, dtype, passes, fails):
    model, near, far = (scaled(np.full(64, 1 + e, dtype), type_name) for e in (0, passes, fails))
    assert check(model, near).rel_l2 == pytest.approx(passes, rel=0.1)
    with pytest.raises(VerificationError, match=r"'y' differs on generated set 1 .* by up to"):
        check(model, far)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_one_wrong_column_shows_at_any_scale_and_beside_huge_ones(size):
    gain = np.full(5000, size, np.float32)
    gain[:50] *= 1e9
    wrong = gain.copy()
    wrong[4321] *= 1.01
    with pytest.raises(VerificationError, match="4321"):
        check(scaled(gain), scaled(wrong))


def test_weights_stored_as_float16_do_not_loosen_the_tolerance():
    text = "(float[N,8] x) => (float[N,8] y) { w = Cast<to=1>(h) p = MatMul(x, w) y = Mul(p, k) }"
    half = rand(8, 8).astype(np.float16)
    with pytest.raises(VerificationError):
        check(*(build(text, h=half, k=np.float32(k)) for k in (1, 1.002)))


def test_float16_arithmetic_inside_a_float32_model_does():
    text = """(float[N,64] x) => (float[N,64] y) {
        h = Cast<to = 10>(x)
        p = Mul(h, k)
        y = Cast<to = 1>(p)
    }"""
    assert check(*(build(text, k=np.float16(k)) for k in (1, 1.001))).rel_l2 > 5e-4


def test_a_fault_beyond_a_clipping_bound_shows():
    text = "(float[N,8] x) => (float[N,8] y) <float low = {{0}}, float high = {{6}}> {{ y = {} }}"
    with pytest.raises(VerificationError):
        check(build(text.format("Clip(x, low, high)")), build(text.format("Relu(x)")))


def regrouped(tail, output, b):
    """Two models that differ in rounding alone: (x a) b and x (a b)."""
    a, head = rand(32, 32, seed=1), f"(float[256,32] x) => ({output})"
    return (
        build(f"{head} {{ h = MatMul(x, a) s = MatMul(h, b) {tail} }}", a=a, b=b),
        build(f"{head} {{ s = MatMul(x, ab) {tail} }}", ab=a @ b),
    )


def test_amplified_rounding_is_no_fault():
    tail = "k = Constant<value_float = 100.0>() t = Mul(s, k) y = Sin(t)"
    record = check(*regrouped(tail, "float[256,8] y", rand(32, 8)))
    assert record.rel_l2 > 1e-4
    assert record.notes == (Observed.SENSITIVE(output="y"),)


def test_rounding_that_swamps_every_output_verifies_nothing():
    tail = "k = Constant<value_float = 1e6>() t = Mul(s, k) y = Sin(t)"
    record = check(*regrouped(tail, "float[256,8] y", rand(32, 8)))
    assert record.rel_l2 > 0.3
    assert not record.verified
    assert record.reason.code is Skipped.ROUNDING_DOMINATES


@pytest.mark.parametrize(
    ("last", "outputs"),
    [
        ("y = Identity(u) z = Neg(x)", "float[256,8] y, float[256,32] z"),
        ("y = Identity(u) z = Shape(x)", "float[256,8] y, int64[2] z"),
        ("y = ArgMax<axis = 1>(u)", "int64[256,1] y"),
    ],
)
def test_one_swamped_output_is_enough_and_labels_count(last, outputs):
    tail = f"k = Constant<value_float = 1e6>() t = Mul(s, k) u = Sin(t) {last}"
    record = check(*regrouped(tail, outputs, rand(32, 8)))
    assert not record.verified
    assert "output 'y'" in record.reason


def test_the_gaps_between_a_few_logits_are_no_steps_of_a_grid():
    text = """(float[1,64] x) => (float[1,3] y) <float step = {0.03}, int8 zero = {0}> {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
        t = MatMul(d, w) y = Add(t, b) }"""
    w = rand(64, 3) / 80
    with pytest.raises(VerificationError):
        check(*(build(text, w=w, b=np.float32([first, 4, 7])) for first in (1, 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("steps", "allowed"), [(1, True), (2, True), (3, False)])
def test_a_short_dequantized_output_shows_its_step(dtype, steps, allowed):
    want, got = (Output.of(dtype([-3, 0, 7, 12 + k]) * dtype(0.37)) for k in (0, steps))
    assert (beyond_rounding(want, got, Tolerance(1e-2, quantized=True)) is None) == allowed


def test_tiny_sigmoid_results_have_an_absolute_error():
    text = """(int64[N] i) => (float[N,64] y) { s = Gather(logits, i) y = Sigmoid(s) }"""
    logits = rand(50, 64) - 13
    assert check(*(build(text, logits=logits * np.float32(k)) for k in (1, 1 + 2e-7))).verified
    with pytest.raises(VerificationError):
        check(build(text, logits=logits), build(text, logits=logits + 1))


def test_an_argmax_near_tie_is_no_fault_but_another_winner_is():
    b = rand(32, 8)
    b[:, 1] = np.nextafter(b[:, 0], np.float32(9))
    tail, output = "y = ArgMax<axis = 1>(s)", "int64[256,1] y"
    model, other = regrouped(tail, output, b)
    assert check(model, other).outputs["y"]["mismatch"] > 0
    with pytest.raises(VerificationError):
        check(model, regrouped(tail, output, b[:, ::-1])[1])
    b = rand(32, 8)
    with pytest.raises(VerificationError):
        check(regrouped(tail, output, b)[0], regrouped(tail, output, b + np.eye(32, 8, 0, "f"))[1])


def test_near_ties_behind_integer_inputs_are_no_fault_either():
    text = "(int64[512] i) => (int64[512,1] y) {{ e = Gather(t, i) {} y = ArgMax<axis = 1>(s) }}"
    t, a, b = rand(999, 32), rand(32, 32, seed=1), rand(32, 8)
    b[:, 1] = np.nextafter(b[:, 0], np.float32(9))
    model = build(text.format("h = MatMul(e, a) s = MatMul(h, b)"), t=t, a=a, b=b)
    merged = text.format("s = MatMul(e, ab)")
    assert check(model, build(merged, t=t, ab=a @ b)).outputs["y"]["mismatch"] > 0
    with pytest.raises(VerificationError):
        check(model, build(merged, t=t, ab=a.T @ b))


def test_quantized_activations_may_flip_a_step_but_not_vanish():
    text = """(float[256,32] x) => (float[256,32] y) <float step = {{0.1}}, int8 zero = {{0}}> {{
        s = Mul(x, k)
        {}
    }}"""
    pair = text.format("q = QuantizeLinear(s, step, zero) y = DequantizeLinear(q, step, zero)")
    model = build(pair, k=np.float32(1))
    assert check(model, build(pair, k=np.float32(1.00005))).max_abs_error == pytest.approx(
        0.1, 1e-3
    )
    with pytest.raises(VerificationError):
        check(model, build(text.format("y = Identity(s)"), k=np.float32(1)))


def test_nan_and_infinity_stay_where_they_are():
    text = "(float[4] x) => (float[4] y) { y = Add(x, w) }"
    model = build(text, w=np.float32([np.nan, np.inf, 1, 2]))
    assert check(model).verified
    for w in ([0, np.inf, 1, 2], [np.nan, -np.inf, 1, 2], [np.nan, np.nan, 1, 2]):
        with pytest.raises(VerificationError, match="NaN or infinity"):
            check(model, build(text, w=np.float32(w)))


class TestFaultyOptimizer:
    """onnxruntime's optimizer is made wrong for one of the models, by swapping in another."""

    TEXT = "(float[N] x) => (float[N] y) {{ {} }}"
    original = build(TEXT.format("y = Neg(x)"))
    sound = build(TEXT.format("a = Neg(x) y = Identity(a)"))
    wrong = build(TEXT.format("y = Abs(x)"))

    def miscompiling(self, *victims):
        hit, wrong = [each.SerializeToString() for each in victims], self.wrong.SerializeToString()

        class Miscompiling(Runtime):
            def session(self, path, *, optimize, **options):
                model = wrong if optimize and path.read_bytes() in hit else path
                return super().session(model, optimize=optimize, **options)

        return Miscompiling()

    def test_a_sound_result_passes_when_the_original_is_miscompiled(self):
        runtime = self.miscompiling(self.original)
        assert check(self.original, self.sound, runtime=runtime).rel_l2 == 0
        runtime = self.miscompiling(self.original, self.sound)
        record = check(self.original, self.sound, runtime=runtime)
        assert record.verified and record.notes == (Observed.OPTIMIZATIONS_OFF(),)

    def test_a_result_with_the_same_fault_as_the_optimizer_fails(self):
        with pytest.raises(VerificationError):
            check(self.original, self.wrong, runtime=self.miscompiling(self.original))

    def test_a_result_that_alone_is_miscompiled_fails(self):
        runtime = self.miscompiling(self.sound)
        samples = read_samples({"x": rand(9)}, ir.from_proto(self.original))
        with pytest.raises(VerificationError, match=r"on the samples .* optimizations on"):
            check(self.original, self.sound, runtime=runtime, samples=samples)
