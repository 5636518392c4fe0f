"""How far rounding may move an output of a lossless result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from jitcore.graph.dataflow import DataFlow
from jitcore.support.text import bracketed
from jitcore.verify.elements import relative_error
from jitcore.verify.outputs import Output, Outputs, changed_form, distance, finfo, widened

_RELATIVE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_NARROWER_FLOATS = 0.25
_QUANTIZED = 1e-2
# The error of onnxruntime's Sigmoid is absolute: it does not shrink with the result.
_SIGMOID_ERROR = 2.0**-22

# A result may differ by this many times what rounding does to the original itself.
_NOISE_FACTOR = 4
_SAMPLE = 1 << 16  # the elements that a median or a quantile is taken from
_FEW = 64  # a smaller output has no typical magnitude of its own
_MASK_VALUE = 1e30  # larger magnitudes are fill values, as in masked logits


@dataclass(frozen=True)
class Tolerance:
    """The rounding that one output is subject to."""

    relative: float
    typical: float = 0.0  # the magnitude over all cases, for an output with few elements
    quantized: bool = False  # whether it follows a quantized activation
    absolute: float = 0.0

    @property
    def gross(self) -> float:
        """A relative error over a whole output that no kernel's rounding explains."""
        return 0.3 if self.quantized else min(max(10 * self.relative, 0.05), 0.5)

    def explains(self, want: Output, got: Output) -> bool:
        """Tell whether two runs of one model are close enough for rounding to be the cause."""
        if want.form != got.form or want.finite_share != got.finite_share:
            return False
        limit = self.gross if self.quantized else min(10 * self.relative, self.gross)
        return relative_error(want, got) <= limit


def tolerances(flow: DataFlow, examples: Sequence[Outputs]) -> dict[str, Tolerance]:
    """Give each output the tolerance of the coarsest arithmetic that leads to it."""
    computed_in = {
        dtype.numpy().name: flow.outputs_computed_in(dtype)
        for dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    }

    def tolerance(name: str) -> Tolerance:
        limits = [_RELATIVE[dtype] for dtype, names in computed_in.items() if name in names]
        outputs = (example[name] for example in examples)
        floats = [output.values for output in outputs if output.is_float and output.values.size]
        if floats:
            limits.append(_RELATIVE.get(floats[0].real.dtype.name, _NARROWER_FLOATS))
        if quantized := name in flow.quantized_outputs:
            limits.append(_QUANTIZED)
        small = [values.ravel() for values in floats if values.size < _FEW]
        typical = _typical(np.abs(widened(np.concatenate(small)))) if small else 0.0
        absolute = _SIGMOID_ERROR if name in flow.sigmoid_outputs else 0.0
        return Tolerance(max(limits, default=0.0), typical, quantized, absolute)

    return {name: tolerance(name) for name in examples[0]}


def beyond_rounding(
    want: Output, got: Output, tolerance: Tolerance, variants: Sequence[Output] = ()
) -> str | None:
    """Describe how `got` differs from `want` by more than rounding, or return None.

    `variants` come from the original under other rounding, and show how much it amplifies that.
    """
    if want.form != got.form:
        return changed_form(want, got, any_shape=any(each.form != want.form for each in variants))
    gap = distance(want, got)
    if not gap.any():
        return None
    moves = [distance(want, variant) for variant in variants if variant.form == want.form]
    noise = np.maximum.reduce(moves) if moves else np.zeros(1, np.float32)
    allowed = _allowed(want, tolerance, noise) if want.is_float else np.zeros(1, np.float32)
    wrong = gap > allowed
    count = int(np.count_nonzero(wrong))
    if not count:
        return None
    worst = float(gap[wrong].max())
    # Near ties, rounding flips a few elements, and not the same ones each time.
    flipped = np.count_nonzero(noise > allowed)
    if count <= _NOISE_FACTOR * flipped and worst <= _NOISE_FACTOR * float(noise.max()):
        return None
    if tolerance.quantized and count <= max(gap.size // 100, 1) and _by_a_step(want, got, wrong):
        return None
    return _describe(want, got, np.where(wrong, gap, 0), count, tolerance)


def _allowed(want: Output, tolerance: Tolerance, noise: np.ndarray) -> np.ndarray:
    """Return how far each element may move."""
    size: np.ndarray = np.abs(widened(want.values))
    if want.finite_share < 1:
        size[~np.isfinite(size)] = 0
    # An element near zero is a difference of larger numbers, and carries their rounding.
    typical = max(_typical(size), tolerance.typical if size.size < _FEW else 0)
    floor = tolerance.absolute + float(finfo(want.values.dtype).smallest_subnormal)
    spread = _sample(noise)
    spread = spread[np.isfinite(spread)]
    amplified = _NOISE_FACTOR * float(np.quantile(spread, 0.9)) if spread.size else 0
    size *= tolerance.relative
    size += tolerance.relative * typical + floor + amplified
    return size


def _typical(magnitudes: np.ndarray) -> float:
    """Take the median: a mean would let a few huge elements hide faults in all the others."""
    sample = _sample(magnitudes)
    sample = sample[(sample > 0) & (sample < _MASK_VALUE)]
    return float(np.median(sample)) if sample.size else 0.0


def _sample(values: np.ndarray) -> np.ndarray:
    flat = values.ravel()
    if flat.size <= _SAMPLE:
        return flat
    return flat[np.random.default_rng(0).integers(0, flat.size, _SAMPLE)]


def _by_a_step(want: Output, got: Output, wrong: np.ndarray) -> bool:
    """Tell whether the wrong elements are within two steps of an 8-bit grid."""
    if want.values.dtype.kind not in "fiu" or want.finite_share < 1:
        return False
    a, b = want.values.astype(np.float64), got.values[wrong].astype(np.float64)
    if not want.is_float:
        return want.values.itemsize <= 2 and bool(np.abs(a[wrong] - b).max() <= 2)
    # A dequantized output shows its own step, which is larger when it leaves its range unused.
    own_step = _grid_step(np.unique(np.append(_sample(a), b)), finfo(want.values.dtype).eps)
    return bool(np.abs(a[wrong] - b).max() <= 2 * max(own_step, np.abs(a).max() / 127))


def _grid_step(levels: np.ndarray, eps: float) -> float:
    """Return the step of the coarsest 8-bit grid that holds the sorted `levels`, or else 0."""
    if not 2 < levels.size <= 256 or not np.isfinite(levels).all():
        return 0
    offsets, slack = levels - levels[0], 4 * float(eps) * np.abs(levels).max()
    steps = offsets[-1] / np.arange(levels.size - 1, 256)[:, None]
    fitting = steps[np.abs(offsets - np.round(offsets / steps) * steps).max(axis=1) <= slack]
    return float(fitting.max(initial=0) + slack * bool(fitting.size))


def _describe(want: Output, got: Output, gap: np.ndarray, count: int, tolerance: Tolerance) -> str:
    at = np.unravel_index(gap.argmax(), gap.shape)
    old, new = want.values[at], got.values[at]
    share = f"{count} of {gap.size} elements differ"
    example = f"at {bracketed(at)}, {old!s} became {new!s}"
    if not want.is_float:
        return f"{share}: {example}"
    if np.isinf(gap[at]):
        return f"{share}, and NaN or infinity came or went: {example}"
    return f"{share} by up to {gap[at]:.3g} (relative tolerance {tolerance.relative:g}): {example}"
