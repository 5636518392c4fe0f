"""A C-ordered tensor as every back end gets it: its arrays, and which elements share a scale."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np


class TensorArrays(NamedTuple):
    """A tensor's floats and the parts of its quantized form, C-contiguous and on one device."""

    values: Any
    codes: Any
    scale: Any
    zero_point: Any  # or None
    tensor_scale: np.float32 | None = None


class Layout(NamedTuple):
    """Every granularity, as a tensor of shape [outer, length, inner] cut along `length`.

    Each cut of `block` rows is a slab, contiguous in memory; the last of each `length` may be
    short. The elements that share a scale are a group: column `c` of slab `s` belongs to group
    `(s % period) * inner + c`, which is the flat index of its scale.
    """

    scale_shape: tuple[int, ...]
    outer: int
    length: int
    inner: int
    block: int
    period: int

    @property
    def size(self) -> int:
        return self.outer * self.length * self.inner

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block)

    @property
    def slabs(self) -> int:
        return self.outer * self.blocks

    @property
    def groups(self) -> int:
        return self.period * self.inner

    @property
    def group_size(self) -> int:
        """The number of elements in a group that is not short."""
        return self.block * (self.slabs // self.period)


@lru_cache(maxsize=256)
def layout_of(shape: tuple[int, ...], axis: int | None, block_size: int | None) -> Layout:
    """The layout for a valid, non-negative `axis` and a positive `block_size`."""
    if axis is None:
        return _one_scale((), prod(shape))
    before, along, after = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
    if block_size is not None:
        blocks = -(-along // block_size)
        scale_shape = (*shape[:axis], blocks, *shape[axis + 1 :])
        block = max(1, min(block_size, along))
        return Layout(scale_shape, before, along, after, block, before * blocks)
    if along == 1:
        return _one_scale((1,), before * after)
    if after == 1 and before > 1:
        return Layout((along,), 1, before, along, before, 1)
    return Layout((along,), before * along, after, 1, max(1, after), along)


def _one_scale(scale_shape: tuple[int, ...], size: int) -> Layout:
    return Layout(scale_shape, 1, size, 1, max(1, size), 1)
