"""How one tensor is rounded, and the record of what that did."""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from jitcore.config import Config
from jitcore.config.settings import DEFAULT_BLOCK_SIZE
from jitcore.formats import Array
from jitcore.quant import QuantizedTensor, dequantize, quantize

KEPT_FLOAT = "kept in float by the plan or an override"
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
    activations: str | None = None
    calibrated: bool = False

    @classmethod
    def left_alone(cls, name: str, format: str, nbytes: int, reason: str) -> "TensorReport":
        return cls(name, format, nbytes, nbytes, reason=reason)


@dataclass(frozen=True)
class Scheme:
    """A number format, and which elements share a scale."""

    format: str
    granularity: str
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
        wants_blocks = size is not None or format == "int4"
        granularity = granularity or ("block" if wants_blocks else "channel")
        block_size = (size or DEFAULT_BLOCK_SIZE) if granularity == "block" else None
        return cls(format or "int8", granularity, block_size)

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
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest code that a searched scale may use."""
        if self.activations:
            return -64, 64  # x86 without VNNI adds two products with a uint8 in 16 bits
        return (-8, 7) if self.format == "int4" else (-127, 127)

    def nbytes(self, channels: int, inputs: int) -> int:
        codes = channels * math.ceil(inputs / (2 if self.format == "int4" else 1))
        scales = channels * math.ceil(inputs / (self.block_size or inputs))
        return codes + scales * (2 if self.half_scales else 4)

    def round(self, values: Array, channel_axis: int, block_axis: int) -> QuantizedTensor:
        axis = {"tensor": None, "channel": channel_axis, "block": block_axis}[self.granularity]
        # With 15 codes a searched scale is clearly better. With 255 there is nothing to gain.
        method = "mse" if self.format == "int4" else "minmax"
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
    return recovered, relative_error(values, recovered)


def relative_error(values: Array, recovered: Array) -> float:
    original, copy = values.reshape(-1), recovered.reshape(-1)
    signal = noise = 0.0
    with np.errstate(invalid="ignore"):
        for start in range(0, original.size, _CHUNK):
            exact = original[start : start + _CHUNK].astype(np.float64)
            signal += float(np.einsum("i,i", exact, exact))
            exact -= copy[start : start + _CHUNK]
            noise += float(np.einsum("i,i", exact, exact))
    return math.sqrt(noise / signal) if signal else 1.0
