"""The constants of the `mse` search. `reference.search` states the method."""

from jitcore.formats.table import Format

# Each is added to the best multiple of the minmax scale so far, and kept if it does better.
OFFSETS = tuple(n / 256 for n in (-64, -64, -32, 32, -16, 16, -8, 8, -4, 4, -2, 2, -1, 1))

# Errors are measured in 1/128 of a minmax step. None reaches 256 steps, so its square fits int32.
RESOLUTION = 128

# A trial must beat minmax by more than rounding can hide: this much for each element, for the
# truncated squares, and the total shifted right by this much, for float32's own error.
MARGIN_PER_ELEMENT = 2
MARGIN_SHIFT = 19

# Outside these minmax scales a trial could overflow or vanish, so none is made.
SMALLEST_SCALE = 2.0**-118
LARGEST_SCALE = 2.0**110


def offsets(format: Format) -> tuple[float, ...]:
    """The walk for a format."""
    if format.scaling == "e8m0":  # the next power of two, which clips nothing
        return (1.0,)
    if format.bits == 16:  # so that it clips no more steps than it would of 8 bits
        return tuple(offset / 256 for offset in OFFSETS)
    return OFFSETS


def resolution(format: Format) -> float:
    """Into how many parts errors divide the minmax scale. None reaches 2**15 of them."""
    if format.codec == "integer":
        return RESOLUTION
    return min(2.0 ** (14 - format.highest_exponent), 512)
