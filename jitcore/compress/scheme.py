"""How one tensor is rounded, and the record of what that did."""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from jitcore.config import WEIGHT_FORMATS, Config
from jitcore.cpu.launch import Buffers
from jitcore.cpu.measuring import extremes, rounding_sums, sums_of_squares
from jitcore.formats import FORMATS, Array, layout_of
from jitcore.quant import QuantizedTensor, dequantize, quantize

KEPT_FLOAT = "kept in float by the plan or an override"
NO_SMALLER = "its codes and scales would be no smaller"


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
    activations: str | None = None
    calibrated: bool = False

    @classmethod
    def left_alone(cls, name: str, format: str, nbytes: int, reason: str) -> "TensorReport":
        return cls(name, format, nbytes, nbytes, reason=reason)


@dataclass(frozen=True)
class Scheme:
    """A number format, and which elements share a scale."""

    format: str
    granularity: str | None
    """None for float16 and bfloat16, which have no scales."""
    block_size: int | None
    half_scales: bool = False
    """Whether scales are stored as float16, where that can hold them."""
    activations: str | None = None

    @classmethod
    def of(cls, config: Config) -> "Scheme":
        """The scheme for weights whose layer keeps float activations, and has no override."""
        return cls._filled(config.weights, config.granularity, config.block_size)

    @classmethod
    def for_tensor(cls, name: str | None, config: Config) -> "Scheme | None":
        """None where an override keeps the tensor in float."""
        given = config.overrides.get(name or "")
        if given is None:
            return cls.of(config)
        if given["weights"] == "float":
            return None
        scheme = cls._filled(given["weights"], given.get("granularity"), given.get("block_size"))
        half_scales = given.get("scales") == "float16"
        return replace(scheme, half_scales=half_scales, activations=given.get("activations"))

    @classmethod
    def _filled(cls, format: str | None, granularity: str | None, size: int | None) -> "Scheme":
        row = WEIGHT_FORMATS[format or "int8"]
        granularity = granularity or (row.granularity if size is None else "block")
        block_size = (size or row.block_size) if granularity == "block" else None
        return cls(row.name, granularity, block_size)

    @staticmethod
    def as_override(scheme: "Scheme | None") -> dict[str, Any]:
        if scheme is None:
            return {"weights": "float"}
        given = {
            "weights": scheme.format,
            "granularity": scheme.granularity,
            "block_size": scheme.block_size,
            "scales": "float16" if scheme.half_scales else None,
            "activations": scheme.activations,
        }
        return {key: value for key, value in given.items() if value is not None}

    @property
    def bits(self) -> int:
        return WEIGHT_FORMATS[self.format].bits

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest code that a searched scale may use."""
        if self.activations:
            return -64, 64  # x86 without VNNI adds two products with a uint8 in 16 bits
        half = 2 ** (self.bits - 1)
        return (-half, half - 1) if self.bits < 8 else (1 - half, half - 1)

    def nbytes(self, channels: int, inputs: int) -> int:
        codes = channels * math.ceil(inputs * self.bits / 8)
        if self.granularity is None:
            return codes
        scales = channels * math.ceil(inputs / (self.block_size or inputs))
        width = 1 if WEIGHT_FORMATS[self.format].fixed_blocks else 2 if self.half_scales else 4
        zero_points = 0 if FORMATS[self.format].signed else scales * self.bits // 8
        return codes + scales * width + zero_points

    def round(self, values: Array, channel_axis: int, block_axis: int) -> QuantizedTensor:
        axis = {"channel": channel_axis, "block": block_axis}.get(self.granularity or "")
        # With 15 codes a searched scale is clearly better. With 255 there is nothing to gain,
        # unless the scale is a power of two, which may clip the largest value.
        searches = self.bits <= 4 or WEIGHT_FORMATS[self.format].fixed_blocks
        method = "mse" if searches else "minmax"
        return quantize(values, self.format, axis=axis, block_size=self.block_size, method=method)

    def report(
        self, name: str, bytes_before: int, bytes_after: int, error: float, calibrated: bool = False
    ) -> TensorReport:
        record = TensorReport(
            name, self.format, bytes_before, bytes_after, self.granularity, self.block_size, error
        )
        return replace(record, activations=self.activations, calibrated=calibrated)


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
    return extremes(values)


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
    return recovered, relative_error(values, recovered)


def rounding_error(values: Array, rounded: QuantizedTensor) -> float:
    """The error that `recover` gives, in one pass and without the recovered floats."""
    overall = None if rounded.tensor_scale is None else np.array(rounded.tensor_scale)
    values = np.ascontiguousarray(values)
    assert values.shape == rounded.shape
    buffers = Buffers(values, rounded.data, rounded.scale, rounded.zero_point, overall)
    layout = layout_of(rounded.shape, rounded.axis, rounded.block_size)
    return _relative(*rounding_sums(buffers, FORMATS[rounded.format], layout))


def narrowed(values: Array, format: str) -> tuple[Array, float]:
    """Return the values as float16 or bfloat16, and their error. Overflow makes that infinite."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = values.astype(format)
    return narrow, relative_error(values, narrow)


def unfit_by_narrowing(values: Array, format: str, error: float) -> str | None:
    if values.dtype.itemsize <= 2:
        return f"already {values.dtype.name}"
    if not math.isfinite(error):
        return f"would overflow {format}"
    # Neither type loses more than this, unless the values are subnormal in it.
    return f"too close to zero for {format}" if error > 2**-8 else None


def relative_error(values: Array, recovered: Array) -> float:
    return _relative(*sums_of_squares(values, recovered))


def _relative(signal: float, noise: float) -> float:
    return math.sqrt(noise / signal) if signal else 1.0
