"""Describing arrays of any strides to a kernel, in as few axes as their layout allows."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple, TypeVar

from jitcore.support.strides import StridedAxis, merge_axes

MOST_AXES = 6  # in `Axes` of strided.cuh
_Item = TypeVar("_Item")


class LoopNest(NamedTuple):
    """Axes, the innermost first, and the offsets of the element that they start from."""

    axes: tuple[StridedAxis, ...]
    source: int = 0
    target: int = 0

    def as_struct(self) -> tuple[Any, ...]:
        """The fields of `Axes`."""
        axes = padded(self.axes, MOST_AXES, StridedAxis(1, 0, 0))
        return len(self.axes), *zip(*axes, strict=True)


def padded(items: Iterable[_Item], length: int, filler: _Item) -> list[_Item]:
    """`items`, made as long as an array in a struct."""
    given = list(items)
    return given + [filler] * (length - len(given))


def in_target_order(axes: Iterable[StridedAxis]) -> LoopNest:
    """The same pairs of elements, visited as the target's addresses ascend."""
    forward, source, target = [], 0, 0
    for axis in axes:
        if axis.target < 0:
            source += (axis.size - 1) * axis.source
            target += (axis.size - 1) * axis.target
            axis = StridedAxis(axis.size, -axis.source, -axis.target)
        forward.append(axis)
    return LoopNest(tuple(merge_axes(forward)), source, target)


def split(loops: LoopNest, most_axes: int = MOST_AXES) -> Iterator[LoopNest]:
    """Loop nests that a kernel can take: one for each place of the outer axes that are too many."""
    inner, outer = loops.axes[:most_axes], loops.axes[most_axes:]
    for place in product(*(range(axis.size) for axis in outer)):
        source = sum(index * axis.source for index, axis in zip(place, outer, strict=True))
        target = sum(index * axis.target for index, axis in zip(place, outer, strict=True))
        yield LoopNest(inner, loops.source + source, loops.target + target)
