"""Which tensors are left alone, whatever holds them. Each check raises Unfit with its reason."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from jitcore.compress.scheme import Scheme
from jitcore.config import Config
from jitcore.findings.weights import LeftAlone, Unfit
from jitcore.formats import FLOAT_TYPES, Array

# Neither float16 nor bfloat16 loses more than this, unless the values are subnormal in it.
_MOST_CAST_ERROR = 2**-8


def scheme_for(
    names: Sequence[str | None], dtype: np.dtype[Any], shape: tuple[int, ...], config: Config
) -> Scheme:
    """What the settings ask for. `names` are the tensor's own, and then those of its layers."""
    if dtype not in FLOAT_TYPES:
        raise Unfit(LeftAlone.NOT_FLOAT())
    check_selected(names, shape, config)
    if (scheme := Scheme.for_tensor(names[0], config)) is None:
        raise Unfit(LeftAlone.KEPT_FLOAT())
    return scheme


def check_selected(names: Sequence[str | None], shape: tuple[int, ...], config: Config) -> None:
    for pattern in config.exclude:
        # Brackets are special in a pattern and common in names, so a name also matches itself.
        if any(name == pattern or fnmatchcase(name, pattern) for name in names if name is not None):
            raise Unfit(LeftAlone.EXCLUDED(pattern=pattern))
    if math.prod(shape) == 0:
        raise Unfit(LeftAlone.EMPTY())
    if len(shape) < config.min_rank:
        raise Unfit(LeftAlone.LOW_RANK(min_rank=config.min_rank))
    if math.prod(shape) < config.min_elements:
        raise Unfit(LeftAlone.FEW_ELEMENTS(min_elements=config.min_elements))


def check_cast(dtype: np.dtype[Any], scheme: Scheme) -> None:
    """A format without scales must be narrower than the tensor's type."""
    if not scheme.row.has_scales and dtype.itemsize <= scheme.row.dtype.itemsize:
        raise Unfit(LeftAlone.ALREADY_NARROW(format=dtype.name))


def check_smaller(bytes_before: int, bytes_after: int) -> None:
    if bytes_after >= bytes_before:
        raise Unfit(LeftAlone.NO_SMALLER())


def check_range(low: float, high: float) -> None:
    """`low` and `high` are the tensor's least and greatest values."""
    if not (math.isfinite(low) and math.isfinite(high)):
        raise Unfit(LeftAlone.NOT_FINITE())
    if low == high == 0:
        raise Unfit(LeftAlone.ALL_ZEROS())
    limits = np.finfo(np.float32)
    if not float(limits.smallest_subnormal) <= max(-low, high) <= float(limits.max):
        raise Unfit(LeftAlone.BEYOND_FLOAT32())


def check_error(error: float, dtype: np.dtype[Any], scheme: Scheme) -> None:
    """`error` is the rounded tensor's relative error, once it is restored to `dtype`."""
    is_cast = not scheme.row.has_scales
    if not math.isfinite(error):
        raise Unfit(LeftAlone.OVERFLOW(format=scheme.format if is_cast else dtype.name))
    if is_cast and error > _MOST_CAST_ERROR:
        raise Unfit(LeftAlone.UNDERFLOW(format=scheme.format))


def check_learned(values: Array, low: float, high: float, *, looked_up: bool) -> None:
    """Recognize tables that were computed rather than learned, which rounding would break.

    An exporter turns such tables into constants of the graph. `looked_up` says that only Gather
    reads this one.
    """
    flat = values.reshape(-1)
    # A mask holds -1e4 (-9984 in bfloat16) or less many times, and nothing as large and positive.
    if (
        low <= -9984
        and np.count_nonzero(flat <= low / 2) > max(1, flat.size // 1000)
        and high < -low / 2
    ):
        raise Unfit(LeftAlone.MASK())
    # The first few values are enough to clear most tensors.
    if all(np.array_equal(part, np.rint(part)) for part in (flat[:4096], flat)):
        raise Unfit(LeftAlone.WHOLE_NUMBERS())
    # Near ±1 lie 9% of a sine wave's values, and 1% of a uniform distribution's.
    peaks = 0.999 < max(-low, high) <= 1 and np.count_nonzero(np.abs(flat) > 0.99) > flat.size / 25
    if peaks or (looked_up and _columns_are_waves(values)):
        raise Unfit(LeftAlone.SINUSOIDS())


def _columns_are_waves(table: Array) -> bool:
    """A sine wave of any amplitude has x[p - 1] + x[p + 1] = 2 cos(frequency) x[p]."""
    rows = table[2:66].astype(np.float64)  # the first two may be set aside for padding
    if len(rows) < 12:
        return False
    middle, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    energy = np.maximum(np.square(middle).sum(0), np.finfo(np.float64).tiny)
    factor = (neighbours * middle).sum(0) / energy
    misfit = np.square(neighbours - factor * middle).sum(0) / energy
    # A straight line fits too, with a factor of 2. The limit allows for bfloat16's rounding.
    return bool(np.all(misfit < 1e-3) and np.any(factor < 1.9))
