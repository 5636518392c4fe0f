"""Reducing any two strided arrays to channels, rows, columns and outer axes, cut into tiles."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from jitcore.cpu import CpuKernel
from jitcore.cpu.images import gathers
from jitcore.cpu.images.driver import MAX_GROUP, MAX_TILE_BYTES
from jitcore.support.strides import StridedAxis, merge_axes

TILE_BYTES = MAX_TILE_BYTES
_TILE_PIXELS = 1024
_MAX_SHUFFLED = 8  # channels in a pixel, and bytes from one pixel to the next
_LONG_ROW = 2048  # shorter rows are joined before they are converted
_LEAD_BYTES = 8192
_UNIT = StridedAxis(1, 0, 0)


@dataclass(frozen=True)
class Geometry:
    """If `interleaved`, the target has whole pixels in a row; otherwise a row of one channel."""

    outer: tuple[StridedAxis, ...]
    rows: StridedAxis
    columns: StridedAxis
    offsets: tuple[int, ...]  # of each of the target's channels, within a pixel of the source
    target_channel: int
    interleaved: bool

    @cached_property
    def packed(self) -> bool:
        """Whether a pixel's channels are neighbours in the source."""
        return max(self.offsets) - min(self.offsets) < abs(self.columns.source)

    @cached_property
    def tile(self) -> tuple[int, int, int]:
        """The channels, rows and columns in a tile."""
        channels = len(self.offsets)
        if not self.interleaved:
            channels = min(channels, MAX_GROUP) if self.packed else 1
        most = pixels = max(1, TILE_BYTES // channels)
        if abs(self.columns.source) <= _MAX_SHUFFLED:
            # Nothing is written while a tile is gathered. Small tiles keep the memory bus busy.
            pixels = min(most, max(_TILE_PIXELS, 3 * _TILE_PIXELS // channels))
        if self.columns.size <= (most if self.rows.size > 1 else pixels):
            return channels, max(1, pixels // self.columns.size), self.columns.size
        return channels, 1, pixels & -64 or pixels  # whole cache lines, for streaming

    @property
    def tiles(self) -> int:
        sizes = len(self.offsets), self.rows.size, self.columns.size
        inner = prod(-(-size // step) for size, step in zip(sizes, self.tile, strict=True))
        return inner * prod(axis.size for axis in self.outer)

    @property
    def lead(self) -> int:
        """How far ahead of a gather the source is worth fetching."""
        row_bytes = self.columns.size * abs(self.columns.source)
        if self.rows.size > 1 and row_bytes:
            return -(-_LEAD_BYTES // row_bytes) * self.rows.source
        return _LEAD_BYTES if self.columns.source > 0 else -_LEAD_BYTES

    @property
    def paced(self) -> bool:
        """Whether a tile is one run of the source, so that converting can fetch a later one."""
        channels, rows, _ = self.tile
        whole_pixels = (channels == 1 or self.packed) and abs(self.columns.source) == channels
        return whole_pixels and min(rows, self.rows.size) == 1

    @property
    def gather(self) -> CpuKernel | None:
        """The kernel that puts a tile in the target's order, unless it is so already."""
        channels, step = self.tile[0], self.columns.source
        if channels == 1 and step == 1 and (self.rows.size == 1 or self.columns.size >= _LONG_ROW):
            return None
        interleaved = self.interleaved and channels > 1
        if channels > _MAX_SHUFFLED or not 0 < abs(step) <= _MAX_SHUFFLED:
            return gathers.strided(interleaved)
        pattern = "p" * channels
        if channels > 1 and self.packed:
            pattern = "".join(str(offset - min(self.offsets)) for offset in self.offsets)
        return gathers.shuffled(interleaved, step, pattern)


def geometry_of(
    axes: tuple[StridedAxis, ...], channel_axis: int | None, order: tuple[int, ...], itemsize: int
) -> Geometry | None:
    """How to walk `axes`, or None if the target has no runs of consecutive elements to write.

    Channel `c` of the target is channel `order[c]` of the source. Without a `channel_axis` every
    element is treated alike.
    """
    rest = merge_axes(axis for index, axis in enumerate(axes) if index != channel_axis)[::-1]
    if channel_axis is None:
        channels = _take_channels(rest)
        order = tuple(range(channels.size))
    else:
        channels = axes[channel_axis]
    offsets = tuple(channel * channels.source for channel in order)
    interleaved = channels.size > 1 and channels.target == itemsize
    pixel = itemsize * (channels.size if interleaved else 1)
    columns = (
        rest.pop() if rest and rest[-1].target == pixel else StridedAxis(1, channels.size, pixel)
    )
    if rest and columns.size == 1 and not interleaved:
        return None
    if interleaved and columns.source == channels.size and offsets == tuple(range(channels.size)):
        columns, offsets = StridedAxis(columns.size * channels.size, 1, itemsize), (0,)
    if interleaved and len(offsets) > MAX_TILE_BYTES:
        if columns.size > 1:
            return None
        interleaved = False  # a single pixel can be seen as planes of one element each
    rows = rest.pop() if rest else _UNIT
    return Geometry(tuple(reversed(rest)), rows, columns, offsets, channels.target, interleaved)


def _take_channels(axes: list[StridedAxis]) -> StridedAxis:
    """Remove the axis that is best walked as channels: a short last one, or the source's last."""
    if len(axes) < 2:
        return _UNIT
    if axes[-1].size <= _MAX_SHUFFLED:
        return axes.pop()
    densest = min(range(len(axes) - 1), key=lambda index: abs(axes[index].source))
    return axes.pop(densest) if 0 < abs(axes[densest].source) < abs(axes[-1].source) else _UNIT
