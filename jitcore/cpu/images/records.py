"""What the image kernels are told. Strides and addresses are in bytes."""

import ctypes

MAX_TILE_BYTES = 12288
MAX_GROUP = 64  # planes in a tile
PLANE_PADDING = 128  # at most, after each plane of a gathered tile

# The rows of the table of coefficients. A reciprocal is the sum of a high and a low float32.
COEFFICIENTS = (
    *("divisor", "divisor_high", "divisor_low", "std", "std_high", "std_low"),
    *("mean", "slope", "intercept"),
)


def _words(*names: str) -> tuple[tuple[str, type[ctypes.c_int64]], ...]:
    return tuple((name, ctypes.c_int64) for name in names)


class Walk(ctypes.Structure):
    """A prepared conversion. It never changes, so threads and calls share it."""

    _fields_ = _words(
        # `rank` outer axes, innermost first, each a size, a source stride and a target stride.
        *("outer", "rank", "target_frame"),
        # The three inner axes, and how much of each a tile covers.
        *("channels", "rows", "columns", "tile_channels", "tile_rows", "tile_columns"),
        # `offsets` lists where each of the target's channels is within a source pixel.
        *("offsets", "source_row", "source_column"),
        *("target_channel", "target_row", "target_column", "itemsize", "interleaved"),
        # Kernels. `gather` and `stream` may be 0.
        *("gather", "convert", "stream"),
        # The table has `pitch` floats in a row, which repeat every `period`.
        *("table", "pitch", "period", "table_channel"),
        "header",  # where an array object holds the address of its data
        # How far ahead the source is prefetched: while converting if `paced`, else by the gather.
        *("lead", "paced"),
    )


class Gather(ctypes.Structure):
    """A tile to copy in the target's order: whole pixels, or planes that lie `plane` apart."""

    _fields_ = _words(
        *("source", "offsets", "source_row", "source_column", "lead"),
        *("channels", "columns", "target", "plane"),
    )


class Run(ctypes.Structure):
    """Consecutive bytes to convert. The first takes column `phase` of the table."""

    _fields_ = _words("source", "target", "ahead", "table", "pitch", "period", "phase")
