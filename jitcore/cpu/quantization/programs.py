"""The kernels that finding scales takes, in their order. Making a program compiles them."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jitcore.cpu import CpuKernel, Function, Record, kernel
from jitcore.cpu.intrinsics import divide, invoke
from jitcore.cpu.quantization import scales, search, sweeps
from jitcore.cpu.quantization.job import (
    BYTE_SCALE_SCRATCH,
    FULL_PACE,
    RANGE_SCRATCH,
    SEARCH_SCRATCH,
    SweepJob,
)
from jitcore.formats import Format
from jitcore.formats.search import offsets, resolution


class Total(NamedTuple):
    """A scratch array that a sweep adds to, and how to merge those of several threads."""

    name: str
    dtype: np.dtype[Any]
    merge: np.ufunc


HIGH = Total("high", np.dtype(np.int32), np.maximum)
LOW = Total("low", np.dtype(np.uint32), np.maximum)
ERROR = Total("error", np.dtype(np.int64), np.add)


class ProgramStage(Record):
    """A kernel `(start, stop, job)`: a sweep over elements, or else one over groups."""

    function: Function
    is_sweep: bool
    constant: float  # for `job.constant`
    pace: int  # its share of prefetching the next tile, out of FULL_PACE

    def __init__(self, kernel: CpuKernel, totals: Sequence[Total] = (), **fields: Any) -> None:
        super().__init__(function=kernel, **fields)
        self.kernel, self.totals = kernel, totals


class Program(NamedTuple):
    stages: tuple[ProgramStage, ...]
    scratch: dict[str, int]


@cache
def largest_magnitudes(dtype: str) -> Program:
    """Leaves them in the scratch array `high`."""
    return Program((_extremes(dtype, columns=False, symmetric=True),), RANGE_SCRATCH)


@cache
def fitting(
    dtype: str, columns: bool, format: Format, streaming: bool, symmetric: bool, mse: bool
) -> Program:
    """Finds scales and zero points, and encodes with them."""
    if format.scaling == "float32":
        extremes, fit = _extremes(dtype, columns, symmetric), scales.fit(format, symmetric)
        scratch = RANGE_SCRATCH
    else:
        extremes = _extremes(dtype, columns, symmetric, None if columns else format.block_size)
        fit, scratch = scales.fit_bytes(format), BYTE_SCALE_SCRATCH
    mode = "fitted" if symmetric and format.signed and not mse else "saturate"
    encode = sweeps.encode(dtype, columns, format, streaming, mode)
    stages = (
        extremes,
        ProgramStage(fit),
        *(_search(dtype, columns, format) if mse else ()),
        ProgramStage(encode, is_sweep=True, pace=FULL_PACE - 1),
    )
    return Program(stages, SEARCH_SCRATCH if mse else scratch)


def _extremes(dtype: str, columns: bool, symmetric: bool, block: int | None = None) -> ProgramStage:
    sweep = sweeps.extremes(dtype, columns, symmetric, block)
    return ProgramStage(sweep, (HIGH,) if symmetric else (HIGH, LOW), is_sweep=True, pace=1)


def _search(dtype: str, columns: bool, format: Format) -> list[ProgramStage]:
    errors = ProgramStage(sweeps.errors(dtype, columns, format), (ERROR,), is_sweep=True)
    begin = ProgramStage(search.begin(format.scaling), constant=resolution(format))
    stages = [begin, errors, ProgramStage(search.set_baseline)]
    for offset in offsets(format):
        propose = ProgramStage(search.propose(format.scaling), constant=offset)
        stages += [propose, errors, ProgramStage(search.keep_best(format.scaling), constant=offset)]
    return stages


@kernel
def run_tiles(
    start: int, stop: int, stages: tuple[ProgramStage, ...], tile: int, job: SweepJob
) -> int:
    """Take a range of slabs through every stage, `tile` at a time so that they stay cached.

    A stage whose result is not 0 ends the run.
    """
    while start < stop:
        end = min(start + tile, stop)
        outer, cut = divide(start, job.blocks)
        first = (outer * job.length + cut * job.block) * job.inner
        outer, cut = divide(end, job.blocks)
        last = (outer * job.length + cut * job.block) * job.inner
        job.first_group, fetched = start * job.inner, last * FULL_PACE
        for index in range(len(stages)):
            stage = stages[index]
            job.constant, job.pace = stage.constant, stage.pace
            # Each stage prefetches on from where the one before stopped, so memory never idles.
            job.ahead = (fetched - first * job.pace) // FULL_PACE
            fetched += (last - first) * job.pace
            if stage.is_sweep:
                result: int = invoke(stage.function, first, last, job)
            else:
                result = invoke(stage.function, job.first_group, end * job.inner, job)
            if result:
                return result
        start = end
    return 0
