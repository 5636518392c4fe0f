"""Which kernels a call runs, and in which order. Making a program compiles what it lacks."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jitcore.cpu.job import BYTE_SCALE_SCRATCH, FULL_PACE, RANGE_SCRATCH, SEARCH_SCRATCH, Stage
from jitcore.cpu.native import Option, kernel
from jitcore.formats import FORMATS
from jitcore.formats.search import offsets, resolution


class Total(NamedTuple):
    """A scratch array that a sweep adds to, and how to merge those of several threads."""

    name: str
    dtype: np.dtype[Any]
    merge: np.ufunc


HIGH = Total("high", np.dtype(np.int32), np.maximum)
LOW = Total("low", np.dtype(np.uint32), np.maximum)
ERROR = Total("error", np.dtype(np.int64), np.add)


class Step(NamedTuple):
    builder: str
    options: tuple[Option, ...] = ()
    offset: float = 0
    pace: int = 0
    totals: tuple[Total, ...] = ()

    @property
    def over_elements(self) -> bool:
        return self.builder.startswith("sweeps.")


class Program:
    def __init__(self, *steps: Step, scratch: dict[str, int] | None = None) -> None:
        self.steps, self.scratch = steps, scratch or {}
        self._stages = (Stage * len(steps))(
            *(
                Stage(kernel(s.builder, *s.options).address, s.over_elements, s.offset, s.pace)
                for s in steps
            )
        )
        self.address = ctypes.addressof(self._stages)


@cache
def encoding(dtype: str, columns: bool, format: str, streaming: bool, saturate: bool) -> Program:
    mode = "saturate" if saturate else "overflow"
    return Program(Step("sweeps.encode", (dtype, columns, format, streaming, mode)))


@cache
def decoding(dtype: str, columns: bool, format: str, streaming: bool) -> Program:
    return Program(Step("sweeps.decode", (dtype, columns, format, streaming)))


@cache
def measuring(dtype: str) -> Program:
    """Finds largest magnitudes, and leaves them in the scratch array."""
    return Program(_extremes(dtype, columns=False, symmetric=True), scratch=RANGE_SCRATCH)


@cache
def fitting(
    dtype: str, columns: bool, format: str, streaming: bool, symmetric: bool, search: bool
) -> Program:
    row = FORMATS[format]
    if row.scaling == "float32":
        steps = [_extremes(dtype, columns, symmetric), Step("scales.fit", (format, symmetric))]
        scratch = RANGE_SCRATCH
    else:
        extremes = _extremes(dtype, columns, symmetric, None if columns else row.block_size)
        steps, scratch = [extremes, Step("scales.fit_bytes", (format,))], BYTE_SCALE_SCRATCH
    if search:
        errors = Step("sweeps.errors", (dtype, columns, format), totals=(ERROR,))
        scaling = (row.scaling,)
        steps += [Step("search.begin", scaling, resolution(row)), errors, Step("search.set_bar")]
        for offset in offsets(row):
            steps += [Step("search.propose", scaling, offset), errors]
            steps.append(Step("search.judge", scaling, offset))
    mode = "fitted" if symmetric and row.signed and not search else "saturate"
    encode = Step("sweeps.encode", (dtype, columns, format, streaming, mode), pace=FULL_PACE - 1)
    return Program(*steps, encode, scratch=SEARCH_SCRATCH if search else scratch)


def _extremes(dtype: str, columns: bool, symmetric: bool, block: int | None = None) -> Step:
    totals = (HIGH,) if symmetric else (HIGH, LOW)
    return Step("sweeps.extremes", (dtype, columns, symmetric, block), pace=1, totals=totals)
