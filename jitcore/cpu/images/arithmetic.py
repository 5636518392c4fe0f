"""Kernels that turn a run of bytes into floats.

Two divisions would take three times as long as the rest, and cheaper formulas nearly always give
the same bits. A channel has only 256 inputs, so `mismatches` tries them all before one is trusted.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from jitcore.cpu import Address, Elements, Record, address_of, emitter, kernel_template
from jitcore.cpu.floats import FLOATS
from jitcore.cpu.helpers import target_has
from jitcore.cpu.kernels import KernelSource
from jitcore.cpu.simd import F32, I8, I16, I32, I64, LANES, Pointer, Value, Variable, call, loop
from jitcore.formats import Array
from jitcore.support.pixels import Normalization

Coefficients = Callable[[str], Value]

# The rows of the table of coefficients. A reciprocal is the sum of a high and a low float32.
COEFFICIENTS = (
    *("divisor", "divisor_high", "divisor_low", "std", "std_high", "std_low"),
    *("mean", "slope", "intercept"),
)


class CoefficientTable(Record):
    """A column for each channel, repeated so that a vector can start at any of them."""

    floats: Elements[np.float32]
    pitch: int  # the length of a row
    period: int  # after which its columns repeat

    def __init__(self, normalization: Normalization) -> None:
        channels = len(normalization.mean)
        period = math.lcm(channels, LANES) if channels < LANES else channels
        pitch = (period + 2 * LANES - 1) & -LANES
        rows = _coefficients(normalization)[:, np.arange(pitch) % channels]
        spare = np.empty(rows.size + LANES, np.float32)
        floats = spare[-address_of(spare) % 64 // 4 :][: rows.size]  # on a cache line
        floats[:] = rows.ravel()
        super().__init__(floats=floats, pitch=pitch, period=period)


def _coefficients(normalization: Normalization) -> Array:
    mean, std = np.array(normalization.mean), np.array(normalization.std)
    divisor = np.full(len(mean), normalization.divisor)
    with np.errstate(all="ignore"):  # what overflows here is found to mismatch
        rows = {"mean": mean, "slope": 1 / (divisor * std), "intercept": -mean / std}
        for name, values in (("divisor", divisor), ("std", std)):
            high = (1 / values).astype(np.float32)
            rows |= {name: values, f"{name}_high": high, f"{name}_low": 1 / values - high}
        return np.array([rows[name] for name in COEFFICIENTS], np.float32)


class ByteRun(Record):
    """Consecutive bytes to convert. The first takes column `phase` of the table."""

    source: Address
    target: Address
    ahead: Address  # what to prefetch meanwhile
    table: CoefficientTable
    phase: int


def _fuses() -> bool:
    """Whether the target has a fused multiply-add. Elsewhere LLVM would call a library."""
    return target_has("fma", "avx")


def _multiply_add(x: Value, factor: Value, term: Value) -> Value:
    if not _fuses():
        return x * factor + term
    return x.wrap(call(x.builder, f"llvm.fma.v{x.lanes}f32", x.ir.type, x.ir, factor.ir, term.ir))


def _over(x: Value, name: str, coefficient: Coefficients) -> Value:
    """`x / y`, as `x * high + x * low` where `high + low` is `1 / y` to 48 bits."""
    if not _fuses():
        return x / coefficient(name)
    return _multiply_add(x, coefficient(f"{name}_high"), x * coefficient(f"{name}_low"))


_FORMULAS: dict[str, Callable[[Value, Coefficients], Value]] = {
    "line": lambda x, c: _multiply_add(x, c("slope"), c("intercept")),
    "scale": lambda x, c: _over(x, "divisor", c),
    "normalize": lambda x, c: _over(_over(x, "divisor", c) - c("mean"), "std", c),
    "divide": lambda x, c: (x / c("divisor") - c("mean")) / c("std"),
}


def _coefficient(table: Any, name: str, column: Value) -> Pointer:
    return Pointer(table.floats, F32, table.pitch * COEFFICIENTS.index(name) + column)


def _evaluate(formula: str, dtype: str, x: Value, coefficient: Coefficients) -> Value:
    y = _FORMULAS[formula](x, coefficient)
    if dtype == "bfloat16" and formula != "divide":
        return ((y.view(I32) + 0x8000) >> 16).to(I16)  # ties go up, and seldom occur
    return FLOATS[dtype].narrow(y)


@lru_cache(maxsize=64)
def table_and_formula(normalization: Normalization, dtype: str) -> tuple[CoefficientTable, str]:
    """The coefficients, and the cheapest formula that gets the exact bits from them."""
    if dtype != "float32":
        formulas = ["line", "normalize"]  # rounding to a half mostly hides a line's errors
    elif (normalization.mean, normalization.std) == ((0,), (1,)):
        formulas = ["scale"]
    else:
        formulas = ["normalize"]
    table, channels = CoefficientTable(normalization), len(normalization.mean)
    exact = (name for name in formulas if not mismatches(dtype, name)(0, channels, table))
    return table, next(exact, "divide")


@kernel_template
def mismatches(dtype: str, formula: str) -> KernelSource:
    """Count the bytes for which `formula` gives other bits, in columns `start` to `stop`."""

    @emitter(int)
    def count_columns(builder: Any, start: Value, stop: Value, table: Any) -> Value:
        count = Variable(start.constant(I32, 0))
        with loop(start, stop) as column, loop(start.like(0), start.like(256), LANES) as first:
            values = {n: _coefficient(table, n, column).scalar().splat() for n in COEFFICIENTS}
            lanes = start.wrap(count.get().ir.type(list(range(LANES))))
            x = (first.to(I32).splat() + lanes).to(F32)
            fast, exact = (_evaluate(n, dtype, x, values.__getitem__) for n in (formula, "divide"))
            bits = I32 if fast.is_float else I16
            count.set(count.get() + (fast.view(bits).equals(exact.view(bits)).to(I32) ^ 1))
        return count.get().reduce("add").to(I64)

    def mismatches(start: int, stop: int, table: CoefficientTable) -> int:
        return int(count_columns(start, stop, table))

    return mismatches


@kernel_template
def convert(dtype: str, formula: str, periodic: bool, streaming: bool) -> KernelSource:
    """Convert elements `start` to `stop`; if `periodic`, each with the table's next column.

    A streaming kernel takes multiples of 32 elements that start on a cache line of the target.
    """

    @emitter()
    def convert_range(builder: Any, start: Value, stop: Value, run: Any) -> None:
        period = run.table.period
        fixed = {name: _coefficient(run.table, name, run.phase).scalar() for name in COEFFICIENTS}
        phase = Variable(run.phase)

        def seek(index: Value) -> None:
            if periodic:
                phase.set(index.wrap(builder.urem((run.phase + index).ir, period.ir)))

        def step(index: Value, lanes: int) -> None:
            def coefficient(name: str) -> Value:
                if periodic and not name.startswith("divisor"):
                    return _coefficient(run.table, name, phase.get()).load(None, lanes)
                return fixed[name].splat(lanes)

            x = Pointer(run.source, I8, index).load(None, lanes).to(I32).to(F32)
            y = _evaluate(formula, dtype, x, coefficient)
            Pointer(run.target, FLOATS[dtype].storage, index).store(y, streaming=streaming)
            if periodic:
                moved = phase.get() + lanes
                phase.set((moved < period).where(moved, moved - period))

        seek(start)
        pairs_end = stop - ((stop - start) & (2 * LANES - 1))
        with loop(start, pairs_end, 2 * LANES) as index:
            Pointer(run.ahead, I8, index).prefetch()
            step(index, LANES)
            step(index + LANES, LANES)
        if streaming:
            return
        with builder.if_else((stop - start < LANES).ir) as (short, long):
            with short, loop(start, stop) as index:
                step(index, 1)
            with long, loop(pairs_end, stop, LANES) as index:
                last = index.at_most(stop - LANES)  # the last vector overlaps the one before
                seek(last)
                step(last, LANES)

    def convert(start: int, stop: int, run: ByteRun) -> None:
        convert_range(start, stop, run)

    return convert
