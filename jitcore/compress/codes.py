"""A rounded weight, and what its codes stand for."""

import functools
from dataclasses import dataclass

import numpy as np

from jitcore.formats import FORMATS, Array
from jitcore.formats.scaling import widen

_BAND_ELEMENTS = 1 << 17  # the temporaries of a band stay in the cache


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
        values, steps = np.empty(self.codes.shape, np.float32), self.steps()
        blocks = np.arange(len(values)) // (block_size or len(values))
        height = max(1, _BAND_ELEMENTS // self.codes.shape[1])
        for start in range(0, len(values), height):
            rows = slice(start, start + height)
            codes, band = self.codes[rows], values[rows]
            band[...] = codes if is_integer(format) else levels_of(format)[codes.view(np.uint8)]
            if self.zero_points is not None:
                band -= self.zero_points[blocks[rows]].astype(np.float32)
            with np.errstate(over="ignore"):
                band *= steps[blocks[rows]]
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
