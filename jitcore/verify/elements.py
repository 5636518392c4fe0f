"""Errors taken element by element: relative L2, the largest difference, the share that changed."""

import math
import sys
from typing import NamedTuple

import numpy as np

from jitcore.verify.outputs import Output, padded

_CHUNK = 1 << 16
_TINY = 1e-24  # beside a sum of squares above this, those that underflow float32 do not count


class ElementErrors:
    """One output's error, summed over input sets. The original's NaN and infinity are left out."""

    def __init__(self) -> None:
        self.compared = 0
        self._norm = self._error_norm = self._largest = 0.0
        self._changed = 0
        self._measurable = self._discrete = False

    def add(self, want: Output, got: Output) -> None:
        a, b = (values.ravel() for values in padded(want.values, got.values))
        if not a.size:
            return
        if not want.is_float:
            self._discrete = True
            self._changed += int(np.count_nonzero(a != b))
            # Narrow integers are pixels or quantized numbers. Wide ones are labels and indices,
            # between which there is no distance.
            if a.dtype.kind not in "iu" or a.dtype.itemsize > 2:
                self.compared += a.size
                return
        self._measurable = True
        for start in range(0, a.size, _CHUNK):
            x, y = a[start : start + _CHUNK], b[start : start + _CHUNK]
            sums = _sums_in_float32(x, y) or _sums_in_float64(x, y)
            self.compared += sums.size
            self._norm = math.hypot(self._norm, sums.norm)
            self._error_norm = math.hypot(self._error_norm, sums.error_norm)
            self._largest = max(self._largest, sums.largest)

    @property
    def value(self) -> float | None:
        """The relative L2 error; None for labels, and where nothing was compared."""
        if not (self._measurable and self.compared):
            return None
        if not self._error_norm:
            return 0.0
        ratio = self._error_norm / self._norm if self._norm else 1.0
        return ratio if math.isfinite(ratio) else sys.float_info.max

    @property
    def max_abs_error(self) -> float | None:
        return None if self.value is None else self._largest

    @property
    def mismatch(self) -> float | None:
        """The share of integers, bools or strings that changed."""
        return self._changed / self.compared if self._discrete else None

    @property
    def relative(self) -> float:
        """One figure for an output of any type."""
        return (self.mismatch if self.value is None else self.value) or 0.0

    def to_dict(self) -> dict[str, float | None]:
        return {
            "rel_l2": self.value,
            "max_abs_error": self.max_abs_error,
            "mismatch": self.mismatch,
        }


def relative_error(want: Output, got: Output) -> float:
    errors = ElementErrors()
    errors.add(want, got)
    return errors.relative


class _ChunkSums(NamedTuple):
    size: int
    norm: float
    error_norm: float
    largest: float


def _sums_in_float32(x: np.ndarray, y: np.ndarray) -> _ChunkSums | None:
    """The quick way. None if a square overflows or vanishes in float32, or is not a number."""
    if not x.dtype == y.dtype == np.float32:
        return None
    with np.errstate(all="ignore"):
        gap = np.abs(x - y)
        largest = float(gap.max())
        squares, error = float(np.square(x).sum()), float(np.square(gap, out=gap).sum())
    if not (_TINY < squares < math.inf and (_TINY < error < math.inf or largest == 0)):
        return None
    return _ChunkSums(x.size, math.sqrt(squares), math.sqrt(error), largest)


def _sums_in_float64(x: np.ndarray, y: np.ndarray) -> _ChunkSums:
    wide = np.complex128 if x.dtype.kind == "c" else np.float64
    x, y = x.astype(wide), y.astype(wide)
    if not (finite := np.isfinite(x) & np.isfinite(y)).all():
        x, y = x[finite], y[finite]
    with np.errstate(over="ignore"):
        gap = np.minimum(np.abs(x - y), sys.float_info.max)
    return _ChunkSums(x.size, _norm(np.abs(x)), _norm(gap), float(gap.max(initial=0)))


def _norm(magnitudes: np.ndarray) -> float:
    """Scale first: the squares of float64 values can overflow or vanish."""
    peak = float(magnitudes.max(initial=0))
    return peak * math.sqrt(np.square(magnitudes / peak).sum()) if peak else 0.0
