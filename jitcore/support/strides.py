"""Strided arrays: the memory that one spans, and walking two in as few axes as they allow."""

from collections.abc import Iterable
from functools import lru_cache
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


@lru_cache(maxsize=256)
def reach(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int = 1) -> tuple[int, int]:
    """The bytes that an array spans before its first element, and from that element on."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(min(step, 0) for step in steps), itemsize + sum(max(step, 0) for step in steps)
