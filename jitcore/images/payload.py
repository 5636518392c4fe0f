"""How host images are laid out in the bytes that travel to the device."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided

from jitcore.formats import Array
from jitcore.images.options import Options, plan_for
from jitcore.support.pixels import Conversion
from jitcore.support.strides import reach

MOST_WASTE = 4 / 3  # sending the alpha of `rgba[..., :3]` costs less than picking it out


class Payload(NamedTuple):
    """Host arrays whose elements, end to end, fill a device buffer; and how to read that."""

    parts: list[Array]
    nbytes: int
    origin: int  # where in the buffer the result's first element comes from
    plan: Conversion  # with the buffer's strides, and no separate frames

    def rows_within(self, nbytes: int) -> int:
        """How much of the result's first axis can be made from the buffer's first `nbytes`."""
        plan = self.plan
        if nbytes == self.nbytes:
            return plan.shape[0] if plan.shape else 1
        if plan.channel_axis == 0 or plan.source_strides[0] <= 0:
            return 0
        first_row_end = self.origin + reach(plan.shape[1:], plan.source_strides[1:])[1]
        return max(0, (nbytes - first_row_end) // plan.source_strides[0] + 1)


def pack(frames: list[Array], count: int | None, options: Options) -> Payload:
    """The payload for frames of one shape and strides, as `read_images` returns them."""
    shape, strides = frames[0].shape, frames[0].strides
    if not frames[0].size:
        return Payload([], 0, 0, plan_for(options, shape, strides, count))
    ascending: Any = (*(slice(None, None, -1 if stride < 0 else 1) for stride in strides), ...)
    span = sum(reach(shape, strides))
    if span <= MOST_WASTE * frames[0].size:
        parts = [as_strided(frame[ascending], (span,), (1,), writeable=False) for frame in frames]
    else:  # the gaps are left out, and the order in memory is kept, since that copies fastest
        order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
        parts = [frame[ascending].transpose(order) for frame in frames]
        dense = {axis: prod(parts[0].shape[place + 1 :]) for place, axis in enumerate(order)}
        strides = tuple(
            -dense[axis] if old < 0 else dense[axis] for axis, old in enumerate(strides)
        )
    plan = plan_for(options, shape, strides, count)
    if count is not None:
        plan = plan._replace(frames=None, source_strides=(parts[0].size, *plan.source_strides[1:]))
    return Payload(parts, parts[0].size * len(parts), reach(shape, strides)[0], plan)


def pieces(part: Array, limit: int) -> Iterator[Array]:
    """Views of at most `limit` bytes that cover `part` in order."""
    row = part.size // len(part)
    if row > limit:
        for each in part:
            yield from pieces(each, limit)
    else:
        for start in range(0, len(part), limit // row):
            yield part[start : start + limit // row]


def chunks(parts: list[Array], limit: int) -> Iterator[list[Array]]:
    """The pieces of all parts, in groups of at most `limit` bytes."""
    group: list[Array] = []
    room = limit
    for part in parts:
        for piece in pieces(part, limit):
            if piece.size > room:
                yield group
                group, room = [], limit
            group.append(piece)
            room -= piece.size
    if group:
        yield group
