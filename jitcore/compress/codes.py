"""A rounded weight, and what its codes stand for."""

import functools
from dataclasses import dataclass

import numpy as np

from jitcore.formats import FORMATS, Array
from jitcore.formats.scaling import widen


@dataclass(frozen=True)
class Rounded:
    """Codes of [inputs, channels], scales of [blocks, channels], and their relative error."""

    codes: Array
    scales: Array | None
    """None for float16 and bfloat16, whose codes are the values."""
    error: float
    calibrated: bool = False
    zero_points: Array | None = None
    tensor_scale: np.float32 | None = None

    def steps(self) -> Array:
        """The scales as float32, the tensor's scale included."""
        assert self.scales is not None
        return widen(self.scales, self.tensor_scale)

    def decoded(self, format: str, block_size: int | None) -> Array:
        if self.scales is None:
            return self.codes.astype(np.float32)
        blocks = np.arange(len(self.codes)) // (block_size or len(self.codes))
        if is_integer(format):
            values = self.codes.astype(np.float32)
        else:
            values = levels_of(format)[self.codes.view(np.uint8)]
        if self.zero_points is not None:
            values -= self.zero_points.astype(np.float32)[blocks]
        with np.errstate(over="ignore"):
            values *= self.steps()[blocks]
        return values


def is_integer(format: str) -> bool:
    return format in FORMATS and FORMATS[format].codec == "integer"


@functools.cache
def levels_of(format: str) -> Array:
    """The float32 value of each bit pattern of a format of up to 8 bits."""
    row = FORMATS[format]
    if row.codebook:
        return np.array(row.codebook, np.float32)
    return np.arange(2**row.bits, dtype=np.uint8).view(row.dtype).astype(np.float32)
