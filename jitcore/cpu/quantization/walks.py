"""Walks over a layout: cutting a range of elements into spans, and finding their groups."""

from typing import NamedTuple

from jitcore.cpu import helper
from jitcore.cpu.intrinsics import divide
from jitcore.cpu.kernels import KernelSource
from jitcore.cpu.quantization.job import SweepJob
from jitcore.cpu.quantization.spans import Loop, Operation, span_loop
from jitcore.cpu.simd import LANES


class FixedBlocks(NamedTuple):
    """A faster loop, for rows that are whole blocks of this size, a power of two from 16 to 64."""

    loop: Loop
    block: int
    at_a_time: int


def walk(
    operation: Operation, columns: bool, codes_per_byte: int = 1, fixed: FixedBlocks | None = None
) -> KernelSource:
    """The sweep of `operation`. `columns` is for layouts whose `inner` is above 1."""
    span = span_loop(operation, not columns, codes_per_byte)
    if columns:
        return _walk_columns(span)
    runs = _walk_runs(span, span_loop(operation, True, codes_per_byte, whole_vectors=True))
    return runs if fixed is None else _walk_fixed(fixed, runs)


def _walk_fixed(fixed: FixedBlocks, otherwise: KernelSource) -> KernelSource:
    loop, block, blocks = fixed
    size, walk_rest = block * blocks, helper(otherwise)

    def walk_fixed(start: int, stop: int, job: SweepJob) -> None:
        if job.block == block and job.length & (block - 1) == 0:  # so ranges hold whole blocks
            group = divide(start, block)[0]
            while start + size <= stop:
                loop(job, start, start + size, group)
                start, group = start + size, group + blocks
        if start < stop:
            walk_rest(start, stop, job)

    return walk_fixed


def _walk_runs(span: Loop, whole_span: Loop) -> KernelSource:
    """Each block is a span of one group."""

    def walk_runs(start: int, stop: int, job: SweepJob) -> None:
        length, block, period = job.length, job.block, job.period
        row, along = divide(start, length)
        cut, into_block = divide(along, block)
        group = divide(row * job.blocks + cut, period)[1]
        row_end, block_end = start - along + length, start - into_block + block
        if into_block == 0 and block % LANES == 0 and divide(length, block)[1] == 0:
            # Equal blocks of whole vectors: for short ones, the bookkeeping below is half the cost.
            while block_end <= stop:
                whole_span(job, start, block_end, group)
                group = 0 if group + 1 == period else group + 1
                start, block_end = block_end, block_end + block
            row_end = block_end
        while start < stop:
            end = row_end if row_end < stop else stop  # `min` would take longer to compile
            end = block_end if block_end < end else end
            span(job, start, end, group)
            if end == row_end:
                row_end += length
            group = 0 if group + 1 == period else group + 1
            start, block_end = end, end + block

    return walk_runs


def _walk_columns(span: Loop) -> KernelSource:
    """Each row of `inner` elements is a span of consecutive groups."""

    def walk_columns(start: int, stop: int, job: SweepJob) -> None:
        length, block, inner = job.length, job.block, job.inner
        row, column = divide(start, inner)
        outer, along = divide(row, length)
        cut, into_block = divide(along, block)
        group = (outer * job.blocks + cut) * inner
        while start < stop:
            end = start - column + inner
            end = end if end < stop else stop
            span(job, start, end, group + column)
            start, column, along, into_block = end, 0, along + 1, into_block + 1
            if along == length or into_block == block:
                group, into_block = group + inner, 0
            if along == length:
                along = 0

    return walk_columns
