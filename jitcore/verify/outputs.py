"""Outputs of any type in one form, and the errors between them."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jitcore.verify.interface import bracketed, is_float

_CHUNK = 1 << 16
_TINY = 1e-24  # beside a sum of squares above this, those that underflow float32 do not count


@dataclass(frozen=True, eq=False)
class Flat:
    """A tensor, sequence, map or optional: its elements, and a description of the rest."""

    kind: str  # what no input can change: the element type and the rank
    form: str  # also the sizes and the keys
    values: np.ndarray
    source: Any = None  # as onnxruntime gave it

    @property
    def is_float(self) -> bool:
        return is_float(self.values.dtype) or self.values.dtype.kind == "c"

    @cached_property
    def finite_share(self) -> float:
        if not self.is_float or not self.values.size:
            return 1.0
        return np.count_nonzero(np.isfinite(self.values)) / self.values.size

    def count_changes(self, other: "Flat") -> int:
        if self.form != other.form:
            return 1
        return int(np.count_nonzero(distance(self, other)))


def flatten(value: Any) -> Flat:
    if value is None:
        return Flat("nothing", "nothing", np.empty(0, np.float32))
    if isinstance(value, dict):
        keys = sorted(value)
        values = np.array([value[key] for key in keys])
        # Python's floats hide that onnxruntime's maps hold float32.
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        return Flat("map", f"map of {keys}", values, value)
    if isinstance(value, list):
        items = [flatten(item) for item in value]
        forms = [item.form for item in items]
        listed = forms[0] if len(set(forms)) == 1 else ", ".join(forms)
        parts = [item.values.ravel() for item in items] or [np.empty(0, np.float32)]
        form = f"sequence of {len(items)} ({listed})"
        return Flat("sequence", form, np.concatenate(parts), value)
    array = np.asarray(value)
    name = "string" if array.dtype.kind in "OU" else array.dtype.name
    kind, form = f"{name} of rank {array.ndim}", name + bracketed(array.shape)
    return Flat(kind, form, np.atleast_1d(array), value)


def widened(values: np.ndarray) -> np.ndarray:
    """Return floats in a type that NumPy computes quickly in."""
    return values if values.dtype.itemsize >= 4 else values.astype(np.float32)


def distance(want: Flat, got: Flat) -> np.ndarray:
    """Return |got - want|: infinite where NaN or infinity came or went, 1 where a label changed."""
    if not want.is_float:
        return np.asarray(want.values != got.values, np.float32)
    a, b = widened(want.values), widened(got.values)
    with np.errstate(invalid="ignore", over="ignore"):
        gap: np.ndarray = np.abs(a - b)
    if (undefined := np.isnan(gap)).any():
        a, b = a[undefined], b[undefined]
        gap[undefined] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)
    return gap


def padded(want: Flat, got: Flat) -> tuple[Flat, Flat]:
    """Extend both with zeros to one shape, so that what either lacks counts as error in full."""
    if want.values.shape == got.values.shape:
        return want, got
    shape = tuple(map(max, want.values.shape, got.values.shape))

    def pad(output: Flat) -> Flat:
        values = np.zeros(shape, output.values.dtype)
        values[tuple(map(slice, output.values.shape))] = output.values
        return Flat(output.kind, output.form, values)

    return pad(want), pad(got)


def turned_non_finite(want: Flat, got: Flat) -> int:
    """Count the elements that were finite and no longer are."""
    if got.finite_share == 1:
        return 0
    return int(np.count_nonzero(np.isfinite(want.values) & ~np.isfinite(got.values)))


class Tally:
    """One output's error, summed over input sets. The original's NaN and infinity are left out."""

    def __init__(self) -> None:
        self.compared = 0
        self._norm = self._error_norm = self._largest = 0.0
        self._changed = 0
        self._measurable = self._discrete = False

    def add(self, want: Flat, got: Flat) -> "Tally":
        a, b = want.values.ravel(), got.values.ravel()
        if not a.size:
            return self
        if not want.is_float:
            self._discrete = True
            self._changed += int(np.count_nonzero(a != b))
            # Narrow integers are pixels or quantized numbers. Wide ones are labels and indices,
            # between which there is no distance.
            if a.dtype.kind not in "iu" or a.dtype.itemsize > 2:
                self.compared += a.size
                return self
        self._measurable = True
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        for start in range(0, a.size, _CHUNK):
            x, y = (values[start : start + _CHUNK] for values in (a, b))
            if x.dtype == y.dtype == np.float32 and self._add_quickly(x, y):
                continue
            x, y = x.astype(wide), y.astype(wide)
            if not (finite := np.isfinite(x) & np.isfinite(y)).all():
                x, y = x[finite], y[finite]
            with np.errstate(over="ignore"):
                gap = np.minimum(np.abs(x - y), sys.float_info.max)
            self.compared += x.size
            self._norm = math.hypot(self._norm, _norm(np.abs(x)))
            self._error_norm = math.hypot(self._error_norm, _norm(gap))
            self._largest = max(self._largest, float(gap.max(initial=0)))
        return self

    def _add_quickly(self, x: np.ndarray, y: np.ndarray) -> bool:
        """Stay in float32, unless a square overflows or vanishes there, or is not a number."""
        with np.errstate(all="ignore"):
            gap = np.abs(x - y)
            largest = float(gap.max())
            squares, error = float(np.square(x).sum()), float(np.square(gap, out=gap).sum())
        if not (_TINY < squares < math.inf and (_TINY < error < math.inf or largest == 0)):
            return False
        self.compared += x.size
        self._norm = math.hypot(self._norm, math.sqrt(squares))
        self._error_norm = math.hypot(self._error_norm, math.sqrt(error))
        self._largest = max(self._largest, largest)
        return True

    @property
    def rel_l2(self) -> float | None:
        if not (self._measurable and self.compared):
            return None
        if not self._error_norm:
            return 0.0
        ratio = self._error_norm / self._norm if self._norm else 1.0
        return ratio if math.isfinite(ratio) else sys.float_info.max

    @property
    def mismatch(self) -> float | None:
        return self._changed / self.compared if self._discrete else None

    @property
    def relative(self) -> float:
        """One figure for an output of any type."""
        return (self.mismatch if self.rel_l2 is None else self.rel_l2) or 0.0

    def to_dict(self) -> dict[str, float | None]:
        largest = None if self.rel_l2 is None else self._largest
        return {"rel_l2": self.rel_l2, "max_abs_error": largest, "mismatch": self.mismatch}


def _norm(magnitudes: np.ndarray) -> float:
    """Scale first: the squares of float64 values can overflow or vanish."""
    peak = float(magnitudes.max(initial=0))
    return peak * math.sqrt(np.square(magnitudes / peak).sum()) if peak else 0.0
