"""Converting uint8 images on the device: which kernel takes a plan, and with what arguments."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from jitcore.cuda.device import DeviceArray
from jitcore.cuda.launcher import THREADS, WARP, WIDEST, DeviceKernel, blocks_for, kernel, typed
from jitcore.cuda.strided import MOST_AXES, LoopNest, in_target_order, padded, split
from jitcore.support.pixels import Conversion
from jitcore.support.strides import StridedAxis

MOST_FRAMES = MOST_CHANNELS = 64  # in a launch: `Frames` and `Channels` of pixels.cuh
ROW_CHANNELS = 4  # the most that the row kernel takes at once
STAGED_BYTES = 2048  # by a warp: up to four wide loads for each lane
NARROWEST_ROW = 16  # pixels; narrower rows would leave most of a warp idle


class Channel(NamedTuple):
    source_offset: int
    mean: float
    std: float


class Channels(NamedTuple):
    """Neighbouring channels of the result."""

    items: tuple[Channel, ...]
    target_stride: int
    divisor: float

    def as_struct(self) -> tuple[Any, ...]:
        columns = zip(*padded(self.items, MOST_CHANNELS, Channel(0, 0, 1)), strict=True)
        return len(self.items), self.divisor, self.target_stride, *columns

    def groups(self, size: int) -> Iterator[tuple[int, "Channels"]]:
        """At most `size` at a time, each with its offset in the target."""
        for first in range(0, len(self.items), size):
            yield first * self.target_stride, self._replace(items=self.items[first : first + size])


class Launch(NamedTuple):
    """All of a launch that depends on no address."""

    kernel: DeviceKernel
    source_offset: int
    target_offset: int
    items: int  # of work in a frame
    per_block: int
    arguments: tuple[Any, ...]  # those after `frames`


def variants() -> list[DeviceKernel]:
    """Every kernel that this module launches."""
    found = []
    for dtype in ("float32", "float16", "bfloat16"):
        found.append(_elements_kernel(dtype))
        for channels in range(1, ROW_CHANNELS + 1):
            planes = product(sorted({1, channels}), repeat=2)
            found += [_rows_kernel(dtype, channels, source, target) for source, target in planes]
    return found


def convert(
    plan: Conversion, source: DeviceArray | Sequence[DeviceArray], out: DeviceArray
) -> None:
    """Queue the conversion on the current stream. The arrays are on the current device.

    `source` is an array with the plan's strides, or a list of them if the plan has frames. `out`
    has the plan's shape and dtype, any strides, and no memory in common with `source`.
    """
    if not out.size:
        return
    frames = source if isinstance(source, list | tuple) else [source]
    addresses = [frame.data.ptr for frame in frames]  # type: ignore[union-attr]
    target, strides = out.data.ptr, out.strides
    frame_stride = strides[0] if plan.frames is not None else 0
    for first in range(0, len(addresses), MOST_FRAMES):
        base, start = addresses[first], target + first * frame_stride
        offsets = tuple([address - base for address in addresses[first : first + MOST_FRAMES]])
        struct = _frames(frame_stride, offsets)
        for launch in launches(plan, strides, target % plan.dtype.itemsize == 0):
            count = launch.items * len(offsets)
            launch.kernel.launch(
                blocks_for(count, launch.per_block),
                base + launch.source_offset,
                start + launch.target_offset,
                count,
                struct,
                *launch.arguments,
            )


@lru_cache(maxsize=16)
def _frames(target_stride: int, source_offsets: tuple[int, ...]) -> Any:
    dtype = _elements_kernel("float32").parameters["frames"]
    return typed((target_stride, padded(source_offsets, MOST_FRAMES, 0)), dtype)


@lru_cache(maxsize=256)
def launches(
    plan: Conversion, target_strides: tuple[int, ...], aligned: bool
) -> tuple[Launch, ...]:
    """What converts one frame into a target with these strides and, if `aligned`, a fit address."""
    loops, channels = _set_channels_aside(plan, target_strides)
    aligned = aligned and not any(stride % plan.dtype.itemsize for stride in target_strides)
    by_rows = aligned and _has_rows(loops, channels, plan.dtype.itemsize)
    return tuple((_by_rows if by_rows else _by_elements)(loops, channels, plan))


def _set_channels_aside(
    plan: Conversion, target_strides: tuple[int, ...]
) -> tuple[LoopNest, Channels]:
    """A frame's channels, and its other axes."""
    axes = [
        StridedAxis(*sides)
        for sides in zip(plan.shape, plan.source_strides, target_strides, strict=True)
    ]
    if plan.frames is not None:
        axes[0] = StridedAxis(1, 0, 0)
    divisor, mean, std = plan.normalization
    if plan.channel_axis is not None:
        axis, order = axes.pop(plan.channel_axis), plan.order
        loops = in_target_order(axes)
    else:
        loops = in_target_order(axes)
        axis, rest = _interleaved_axis(loops.axes)
        loops, order = loops._replace(axes=in_target_order(rest).axes), tuple(range(axis.size))
    if len(mean) == 1:
        mean, std = mean * axis.size, std * axis.size
    items = tuple(map(Channel, [index * axis.source for index in order], mean, std))
    return loops, Channels(items, axis.target, divisor)


def _interleaved_axis(axes: tuple[StridedAxis, ...]) -> tuple[StridedAxis, tuple[StridedAxis, ...]]:
    """Where channels are treated alike, the axis that is best moved as channels, and the others."""
    for index, axis in enumerate(axes if len(axes) > 1 else ()):
        within_a_pixel = index == 0 or 0 < abs(axis.source) < abs(axes[0].source)
        if axis.size <= ROW_CHANNELS and within_a_pixel:
            return axis, axes[:index] + axes[index + 1 :]
    return StridedAxis(1, 0, 0), axes


def _has_rows(loops: LoopNest, channels: Channels, itemsize: int) -> bool:
    """Whether pixels follow closely in the source, and without gaps in the target."""
    if not loops.axes or loops.axes[0].size < NARROWEST_ROW or abs(loops.axes[0].source) > WIDEST:
        return False
    count, step = len(channels.items), loops.axes[0].target
    if step == itemsize:
        return count <= MOST_CHANNELS
    return count <= ROW_CHANNELS and (step, channels.target_stride) == (count * itemsize, itemsize)


def _by_rows(loops: LoopNest, channels: Channels, plan: Conversion) -> Iterator[Launch]:
    row, rows = loops.axes[0], loops._replace(axes=loops.axes[1:])
    for target_offset, group in channels.groups(ROW_CHANNELS):
        offsets = [channel.source_offset for channel in group.items]
        lowest, count = min(offsets), len(offsets)
        items = (item._replace(source_offset=item.source_offset - lowest) for item in group.items)
        source_planes, pixel_bytes = 1, max(offsets) - lowest + 1
        if pixel_bytes > WIDEST:
            source_planes, pixel_bytes = count, 1
        target_planes = count if row.target == plan.dtype.itemsize else 1
        chosen = _rows_kernel(plan.dtype.name, count, source_planes, target_planes)

        # A power of two keeps every piece as well aligned as the row's first.
        fitting = (_span(source_planes) - pixel_bytes) // max(abs(row.source), 1) + 1
        piece_width = _power_of_two_within(fitting)
        pieces = -(-row.size // piece_width)
        shared = (
            group._replace(items=tuple(items)).as_struct(),
            (row.size, pieces, piece_width, row.source, pixel_bytes),
        )
        for part in split(rows):
            arguments = _typed(chosen, part.as_struct(), *shared)
            total = pieces * prod(axis.size for axis in part.axes)
            origin = part.source + lowest, part.target + target_offset
            yield Launch(chosen, *origin, total, THREADS // WARP, arguments)


def _by_elements(loops: LoopNest, channels: Channels, plan: Conversion) -> Iterator[Launch]:
    chosen = _elements_kernel(plan.dtype.name)
    for target_offset, group in channels.groups(MOST_CHANNELS):
        axis = StridedAxis(len(group.items), 0, group.target_stride)
        for part in split(loops, MOST_AXES - 1):
            inner = [other for other in part.axes if other.target < abs(axis.target)]
            axes = (*inner, axis, *part.axes[len(inner) :]) if axis.size > 1 else part.axes
            period = prod(other.size for other in inner)
            arguments = _typed(chosen, LoopNest(axes).as_struct(), group.as_struct(), period)
            total = prod(other.size for other in axes)
            yield Launch(
                chosen, part.source, part.target + target_offset, total, THREADS, arguments
            )


def _typed(chosen: DeviceKernel, *last_arguments: Any) -> tuple[Any, ...]:
    dtypes = list(chosen.parameters.values())[-len(last_arguments) :]
    return tuple(map(typed, last_arguments, dtypes))


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def _span(source_planes: int) -> int:
    return _power_of_two_within(STAGED_BYTES // source_planes)


def _rows_kernel(dtype: str, channels: int, source_planes: int, target_planes: int) -> DeviceKernel:
    return kernel(
        "pixel_rows.cu",
        "convert_rows",
        OUTPUT=dtype,
        CHANNELS=channels,
        SOURCE_PLANES=source_planes,
        TARGET_PLANES=target_planes,
        SPAN=_span(source_planes),
    )


def _elements_kernel(dtype: str) -> DeviceKernel:
    return kernel("pixel_elements.cu", "convert_elements", OUTPUT=dtype)
