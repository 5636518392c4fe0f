"""The constants of the `mse` search. `reference.search` states the method."""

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
LARGEST_SCALE = 2.0**118
