"""What the image kernels are told. Strides and addresses are in bytes."""

from numpy import int64

from jitcore.cpu import Address, Elements, Function, Record
from jitcore.cpu.images.tables import CoefficientTable

MAX_TILE_BYTES = 12288
MAX_GROUP = 64  # planes in a tile
PLANE_PADDING = 128  # at most, after each plane of a gathered tile


class TileWalk(Record):
    """A prepared conversion. It never changes, so threads and calls share it."""

    # `rank` outer axes, innermost first, each a size, a source stride and a target stride.
    outer: Elements[int64]
    rank: int
    target_frame: int

    # The three inner axes, and how much of each a tile covers.
    channels: int
    rows: int
    columns: int
    tile_channels: int
    tile_rows: int
    tile_columns: int

    offsets: Address  # of int64: where each of the target's channels is within a source pixel
    source_row: int
    source_column: int
    target_channel: int
    target_row: int
    target_column: int
    itemsize: int
    interleaved: bool

    gather: Function  # 0 if tiles are in the target's order already
    convert: Function
    stream: Function  # `convert` with streaming stores; 0 for a small target

    table: CoefficientTable
    table_channel: int  # the columns from one channel to the next

    # How far ahead the source is prefetched: while converting if `paced`, else by the gather.
    lead: int
    paced: bool


class SourceTile(Record):
    """A tile to copy in the target's order: whole pixels, or planes that lie `plane` apart."""

    source: Address
    offsets: Address
    source_row: int
    source_column: int
    lead: int
    channels: int
    columns: int
    target: Address
    plane: int


class ByteRun(Record):
    """Consecutive bytes to convert. The first takes column `phase` of the table."""

    source: Address
    target: Address
    ahead: Address  # what to prefetch meanwhile
    table: CoefficientTable
    phase: int
