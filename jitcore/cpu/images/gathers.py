"""Kernels that copy rows `start` to `stop` of a tile's bytes into the order of the target."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from jitcore.cpu import Address, Record, emitter, kernel_template
from jitcore.cpu.kernels import KernelSource
from jitcore.cpu.simd import I8, I64, Pointer, Value, loop

# Byte shuffles work within 16 bytes on every CPU; wider ones do two such blocks side by side.
_BLOCK = 16
_Place = tuple[int, int]  # which loaded vector, and which of a block's bytes in it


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


@kernel_template
def strided(interleaved: bool) -> KernelSource:
    """Any strides and any number of channels, a byte at a time."""
    return _gather(lambda _, start, stop, tile: _bytewise(tile, start, stop, interleaved))


@kernel_template
def shuffled(interleaved: bool, stride: int, channels: str) -> KernelSource:
    """Pixels that are `stride` bytes apart, in rows of any length.

    `channels` has a character for each of the target's. Digits say where they lie in a pixel,
    counted from its lowest byte; "p" is for channels that each have a plane of their own.
    """
    planar = channels[0] == "p"
    offsets = [0 if planar else int(digit) for digit in channels]
    lowest = min(0, stride * (_BLOCK - 1))
    span = abs(stride) * (_BLOCK - 1) + max(offsets) + 1
    # The last load overlaps the one before, so that nothing beyond the last pixel is read.
    loads = [min(first, span - _BLOCK) for first in range(0, span, _BLOCK)]

    def place(pixel: int, channel: int) -> _Place:
        byte = pixel * stride + offsets[channel] - lowest
        load = byte // _BLOCK
        return load + (channel * len(loads) if planar else 0), byte - loads[load]

    count = len(channels)
    if interleaved:
        places = [place(pixel, channel) for pixel in range(_BLOCK) for channel in range(count)]
    else:
        places = [place(pixel, channel) for channel in range(count) for pixel in range(_BLOCK)]

    def copy_rows(builder: Any, start: Value, stop: Value, tile: Any) -> None:
        columns, zero = tile.columns, start.like(0)
        listed = [Pointer(tile.offsets, I64, c).scalar() for c in range(count)]
        origins = listed if planar else [listed[offsets.index(0)]]

        def blocks(row: Value, pixels: Sequence[Value]) -> None:
            vectors = []
            for origin in origins:
                source = tile.source + origin + row * tile.source_row + lowest
                for line in range(0, 2 * span, 64):
                    Pointer(source + tile.lead, I8, pixels[0] * stride + line).prefetch()
                for load in loads:
                    low, high = (Pointer(source, I8, p * stride + load).load(None) for p in pixels)
                    vectors.append(low.shuffle(high, range(2 * _BLOCK)))
            for index in range(count):
                picked = _pick(vectors, places[index * _BLOCK : (index + 1) * _BLOCK])
                for half, pixel in enumerate(pixels):
                    at = row * columns + pixel
                    at = at * count + index * _BLOCK if interleaved else at + tile.plane * index
                    lanes = range(half * _BLOCK, (half + 1) * _BLOCK)
                    Pointer(tile.target, I8, at).store(picked.shuffle(picked, lanes))

        with builder.if_else((columns < _BLOCK).ir) as (narrow, wide):
            with narrow:
                _bytewise(tile, start, stop, interleaved)
            with wide, loop(start, stop) as row, loop(zero, columns, 2 * _BLOCK) as pixel:
                blocks(row, [p.at_most(columns - _BLOCK) for p in (pixel, pixel + _BLOCK)])

    return _gather(copy_rows)


def _gather(emit: Callable[[Any, Value, Value, Any], None]) -> KernelSource:
    copy_rows = emitter()(emit)

    def gather(start: int, stop: int, tile: SourceTile) -> None:
        copy_rows(start, stop, tile)

    return gather


def _pick(vectors: Sequence[Value], places: Sequence[_Place]) -> Value:
    """The bytes at `places`, for both blocks."""

    def part(index: int) -> Value:
        lanes = [
            first + byte if vector == index else 2 * _BLOCK
            for first in (0, _BLOCK)
            for vector, byte in places
        ]
        return vectors[index].shuffle(vectors[index].like(0), lanes)

    merge: Callable[[Value, Value], Value] = or_
    return reduce(merge, map(part, sorted({vector for vector, _ in places})))


def _bytewise(tile: Any, start: Value, stop: Value, interleaved: bool) -> None:
    zero, channels, columns = start.like(0), tile.channels, tile.columns
    with loop(start, stop) as row, loop(zero, channels) as channel:
        offset = Pointer(tile.offsets, I64, channel).scalar()
        source = tile.source + offset + row * tile.source_row
        with loop(zero, columns) as column:
            pixel = row * columns + column
            at = pixel * channels + channel if interleaved else channel * tile.plane + pixel
            byte = Pointer(source, I8, column * tile.source_column).scalar()
            Pointer(tile.target, I8, at).store(byte)
