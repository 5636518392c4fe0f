"""How one tensor is rounded, and the record of what that did."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from jitcore.config import Config
from jitcore.config.settings import DEFAULT_BLOCK_SIZE
from jitcore.formats import Array
from jitcore.quant import QuantizedTensor, dequantize, quantize

NO_SMALLER = "its codes and scales would be no smaller"

_CHUNK = 1 << 18


@dataclass(frozen=True)
class TensorReport:
    """One tensor's format, bytes and relative L2 error, or the reason that it was left alone."""

    name: str
    format: str
    bytes_before: int
    bytes_after: int
    granularity: str | None = None
    block_size: int | None = None
    error: float | None = None
    reason: str | None = None

    @classmethod
    def left_alone(cls, name: str, format: str, nbytes: int, reason: str) -> "TensorReport":
        return cls(name, format, nbytes, nbytes, reason=reason)


@dataclass(frozen=True)
class Scheme:
    """A number format, and which elements share a scale."""

    format: str
    granularity: str
    block_size: int | None

    @classmethod
    def of(cls, config: Config) -> "Scheme":
        format = config.weights or "int8"
        wants_blocks = config.block_size is not None or format == "int4"
        granularity = config.granularity or ("block" if wants_blocks else "channel")
        block_size = (config.block_size or DEFAULT_BLOCK_SIZE) if granularity == "block" else None
        return cls(format, granularity, block_size)

    def round(self, values: Array, channel_axis: int, block_axis: int) -> QuantizedTensor:
        axis = {"tensor": None, "channel": channel_axis, "block": block_axis}[self.granularity]
        # With 15 codes a searched scale is clearly better. With 255 there is nothing to gain.
        method = "mse" if self.format == "int4" else "minmax"
        return quantize(values, self.format, axis=axis, block_size=self.block_size, method=method)

    def report(self, name: str, bytes_before: int, bytes_after: int, error: float) -> TensorReport:
        return TensorReport(
            name, self.format, bytes_before, bytes_after, self.granularity, self.block_size, error
        )


def matches(name: str | None, pattern: str) -> bool:
    """Names hold brackets often enough that a name must also match itself."""
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def unfit_by_config(names: list[str | None], shape: tuple[int, ...], config: Config) -> str | None:
    """Why the settings keep a tensor as it is. `names` are its own and those of its readers."""
    for pattern in config.exclude:
        if any(matches(name, pattern) for name in names):
            return f"excluded by {pattern!r}"
    if math.prod(shape) == 0:
        return "empty"
    if len(shape) < config.min_rank:
        return f"rank below min_rank ({config.min_rank})"
    if math.prod(shape) < config.min_elements:
        return f"smaller than min_elements ({config.min_elements})"
    return None


def value_range(values: Array) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):
        return float(values.min()), float(values.max())


def unfit_by_range(low: float, high: float) -> str | None:
    if not (math.isfinite(low) and math.isfinite(high)):
        return "holds NaN or infinity"
    if low == high == 0:
        return "all zeros"
    limits = np.finfo(np.float32)
    fits = float(limits.smallest_subnormal) <= max(-low, high) <= float(limits.max)
    return None if fits else "holds values beyond float32"


def recover(values: Array, rounded: QuantizedTensor) -> tuple[Array, float]:
    """Return what the rounded tensor stands for, in the type of `values`, and its error."""
    recovered = dequantize(rounded, values.dtype)
    original, copy = values.reshape(-1), recovered.reshape(-1)
    signal = noise = 0.0
    with np.errstate(invalid="ignore"):
        for start in range(0, original.size, _CHUNK):
            exact = original[start : start + _CHUNK].astype(np.float64)
            signal += float(np.einsum("i,i", exact, exact))
            exact -= copy[start : start + _CHUNK]
            noise += float(np.einsum("i,i", exact, exact))
    return recovered, math.sqrt(noise / signal) if signal else 1.0
