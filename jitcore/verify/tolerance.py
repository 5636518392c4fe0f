"""How far rounding may move an output of a lossless result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from jitcore.verify.flow import Flow
from jitcore.verify.interface import bracketed
from jitcore.verify.outputs import Flat, Tally, distance, widened

RELATIVE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_NARROWER_FLOATS = 0.25
_QUANTIZED = 1e-2
# onnxruntime's Sigmoid is exact to the last bits of 1, however small its result.
_SIGMOID_ERROR = 2.0**-22

# A result may differ by this many times what rounding does to the original itself.
_NOISE_FACTOR = 4
_SAMPLE = 1 << 16
_FEW = 64
_MASK_VALUE = 1e30

finfo: Any = ml_dtypes.finfo  # unlike NumPy's, it knows bfloat16


@dataclass(frozen=True)
class Tolerance:
    """The rounding that one output is subject to."""

    relative: float
    typical: float = 0.0  # for outputs too small to have a typical magnitude of their own
    quantized: bool = False
    absolute: float = 0.0

    @property
    def gross(self) -> float:
        """A relative error over a whole output that no kernel's rounding explains."""
        return 0.3 if self.quantized else min(max(10 * self.relative, 0.05), 0.5)

    def explains(self, want: Flat, got: Flat) -> bool:
        """Tell whether two runs of one model are close enough for rounding to be the cause."""
        if want.form != got.form or want.finite_share != got.finite_share:
            return False
        limit = self.gross if self.quantized else min(10 * self.relative, self.gross)
        return Tally().add(want, got).relative <= limit


class Tolerances:
    """Gives each output the tolerance of the coarsest arithmetic that leads to it."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._computed_in = {
            dtype.numpy().name: flow.outputs_computed_in(dtype)
            for dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        }

    def of(self, name: str, examples: Sequence[Flat]) -> Tolerance:
        limits = [RELATIVE[dtype] for dtype, names in self._computed_in.items() if name in names]
        floats = [example for example in examples if example.is_float and example.values.size]
        if floats:
            limits.append(RELATIVE.get(floats[0].values.real.dtype.name, _NARROWER_FLOATS))
        if quantized := name in self._flow.quantized_outputs:
            limits.append(_QUANTIZED)
        small = [example.values.ravel() for example in floats if example.values.size < _FEW]
        typical = _typical(np.abs(widened(np.concatenate(small)))) if small else 0.0
        absolute = _SIGMOID_ERROR if name in self._flow.sigmoid_outputs else 0.0
        return Tolerance(max(limits, default=0.0), typical, quantized, absolute)


def fault(want: Flat, got: Flat, tolerance: Tolerance, echoes: Sequence[Flat] = ()) -> str | None:
    """Describe how `got` differs from `want` by more than rounding, or return None.

    `echoes` are the original's answers under other rounding, and show how much it amplifies that.
    """
    if want.form != got.form:
        if want.kind == got.kind and any(echo.form != want.form for echo in echoes):
            return None
        return f"{want.form} became {got.form}"
    gap = distance(want, got)
    if not gap.any():
        return None
    moves = [distance(want, echo) for echo in echoes if echo.form == want.form]
    noise = np.maximum.reduce(moves) if moves else np.zeros(1, np.float32)
    allowed = _allowed(want, tolerance, noise) if want.is_float else np.zeros(1, np.float32)
    wrong = gap > allowed
    count = int(np.count_nonzero(wrong))
    if not count:
        return None
    worst = float(gap[wrong].max())
    # Near-ties: rounding turns a few elements, and not the same ones each time.
    turned = np.count_nonzero(noise > allowed)
    if count <= _NOISE_FACTOR * turned and worst <= _NOISE_FACTOR * float(noise.max()):
        return None
    if tolerance.quantized and count <= max(gap.size // 100, 1) and _by_a_step(want, got, wrong):
        return None
    return _describe(want, got, np.where(wrong, gap, 0), count, tolerance)


def _allowed(want: Flat, tolerance: Tolerance, noise: np.ndarray) -> np.ndarray:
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


def _by_a_step(want: Flat, got: Flat, wrong: np.ndarray) -> bool:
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


def _describe(want: Flat, got: Flat, gap: np.ndarray, count: int, tolerance: Tolerance) -> str:
    at = np.unravel_index(gap.argmax(), gap.shape)
    old, new = want.values[at], got.values[at]
    share = f"{count} of {gap.size} elements differ"
    example = f"at {bracketed(at)}, {old!s} became {new!s}"
    if not want.is_float:
        return f"{share}: {example}"
    if np.isinf(gap[at]):
        return f"{share}, and NaN or infinity came or went: {example}"
    return f"{share} by up to {gap[at]:.3g} (relative tolerance {tolerance.relative:g}): {example}"
