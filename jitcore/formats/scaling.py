"""Scales that are stored in a byte: how they are found, and what they are worth in float32."""

import numpy as np

from jitcore.formats.table import Array, Format

# An e4m3 scale is a normal number, so that rounding it moves it by a sixteenth at most.
SMALLEST_BLOCK_SCALE = 2.0**-6
LARGEST_BLOCK_SCALE = 448.0

# Between these, any block scale times the tensor scale is normal, and any value is finite.
SMALLEST_TENSOR_SCALE = 2.0**-120
LARGEST_TENSOR_SCALE = float.fromhex("0x1.861860p+116")


def fit_tensor_scale(largest: float, format: Format) -> np.float32:
    """The scale over all blocks of a tensor with this largest magnitude, a finite float32."""
    if largest == 0:
        return np.float32(1)
    with np.errstate(under="ignore"):
        scale = np.float32(largest) / np.float32(format.highest * LARGEST_BLOCK_SCALE)
    return np.float32(min(max(float(scale), SMALLEST_TENSOR_SCALE), LARGEST_TENSOR_SCALE))


def fit_e8m0(largest: Array, format: Format) -> Array:
    """OCP MX v1.0, section 6.3: 2 ** (floor(log2(largest)) - the elements' highest exponent)."""
    exponent = np.maximum((largest.view(np.int32) >> 23) - format.highest_exponent, 0)
    return np.asarray(exponent).astype(np.uint8).view(format.scale_dtype)


@np.errstate(under="ignore")
def fit_e4m3(largest: Array, tensor_scale: np.float32, format: Format) -> Array:
    """The block scales that put each largest magnitude nearest to the highest code."""
    return store(largest / np.float32(format.highest) / tensor_scale, format)


def store(scale: Array, format: Format) -> Array:
    """The nearest scales that the format can hold to float32 ones."""
    if format.scaling == "e4m3":
        scale = np.clip(scale, np.float32(SMALLEST_BLOCK_SCALE), np.float32(LARGEST_BLOCK_SCALE))
    return np.asarray(scale).astype(format.scale_dtype)


@np.errstate(all="ignore")
def widen(scale: Array, tensor_scale: Array | np.float32 | None = None) -> Array:
    """The float32 scales that codes are multiplied by, from stored ones."""
    wide = scale.astype(np.float32)
    return wide if tensor_scale is None else np.asarray(wide * tensor_scale)
