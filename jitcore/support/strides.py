"""Walking two strided arrays together, in as few axes as their layouts allow."""

from collections.abc import Iterable
from typing import NamedTuple


class StridedAxis(NamedTuple):
    """An axis that a source and a target share, with its stride in each, in bytes."""

    size: int
    source: int
    target: int


def merge_axes(axes: Iterable[StridedAxis]) -> list[StridedAxis]:
    """The fewest axes that visit the same pairs of elements, from the target's innermost."""
    merged: list[StridedAxis] = []
    for axis in sorted((a for a in axes if a.size != 1), key=lambda axis: abs(axis.target)):
        if merged and axis[1:] == tuple(merged[-1].size * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged
