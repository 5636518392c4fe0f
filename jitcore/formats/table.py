"""One row for each format that values can be quantized to."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Format:
    """A number format. `codec` names the encoder and decoder that each back end supplies."""

    name: str
    dtype: np.dtype[Any]
    codec: str
    bits: int
    lowest: int
    highest: int

    @property
    def signed(self) -> bool:
        return self.lowest < 0

    @property
    def middle(self) -> int:
        """The code of zero in a symmetric range."""
        return (self.lowest + self.highest + 1) // 2

    @property
    def codes_per_byte(self) -> int:
        return max(1, 8 // self.bits)

    def steps(self, symmetric: bool) -> int:
        """How many steps span the largest magnitude, or for an affine range all the values."""
        return self.highest - (self.middle if symmetric else self.lowest)

    def packed_bytes(self, count: int) -> int:
        return (count * self.bits + 7) // 8


FORMATS = {
    row.name: row
    for row in (
        Format("int8", np.dtype(np.int8), "integer", 8, -128, 127),
        Format("uint8", np.dtype(np.uint8), "integer", 8, 0, 255),
        Format("int4", np.dtype(ml_dtypes.int4), "integer", 4, -8, 7),
        Format("uint4", np.dtype(ml_dtypes.uint4), "integer", 4, 0, 15),
    )
}

# What can be quantized, and dequantized to. The names are here because `dtype.name` is slow.
FLOAT_TYPES: dict[np.dtype[Any], str] = {
    np.dtype(np.float16): "float16",
    np.dtype(ml_dtypes.bfloat16): "bfloat16",
    np.dtype(np.float32): "float32",
    np.dtype(np.float64): "float64",
}
