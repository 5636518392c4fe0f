"""Kernels that fold a range of elements into a few vectors of float64, their totals.

`job.program` points to three addresses: of the totals, and of the arrays.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numpy import int64

from jitcore.cpu.compiler import KernelSource
from jitcore.cpu.floats import FLOATS
from jitcore.cpu.intrinsics import array_at, intrinsic
from jitcore.cpu.simd import F64, I64, LANES, Pointer, Value

_VECTORS = 4  # between two stores of the totals
_STEP = _VECTORS * LANES

_Fold = Callable[[list[Value], list[Value]], list[Value]]


def extremes(kind: str) -> KernelSource:
    """The totals are the least, the greatest, and NaN if there is one."""

    def fold(totals: list[Value], loaded: list[Value]) -> list[Value]:
        (low, high, nan), (x,) = totals, loaded
        return [x.at_most(low), x.at_least(high), x.equals(x).where(nan, x)]

    return _folding(fold, 3, kind)


def sums_of_squares(first: str, second: str) -> KernelSource:
    """The totals are those of the first array, and of the difference."""

    def fold(totals: list[Value], loaded: list[Value]) -> list[Value]:
        (signal, noise), (x, y) = totals, loaded
        difference = x - y
        return [signal + x * x, noise + difference * difference]

    return _folding(fold, 2, first, second)


def _folding(fold: _Fold, count: int, *kinds: str) -> KernelSource:
    @intrinsic
    def step(typing: Any, totals: Any, first: Any, second: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address, *arrays, start = (Value(builder, argument) for argument in arguments)
            slots = [
                Pointer(address, F64, start.constant(I64, LANES * slot, None))
                for slot in range(count)
            ]
            held = [slot.load(None) for slot in slots]
            for offset in range(0, _STEP, LANES):
                pairs = zip(arrays, kinds, strict=False)
                held = fold(held, [_load(array, kind, start + offset) for array, kind in pairs])
            for slot, total in zip(slots, held, strict=True):
                slot.store(total)

        return types.void(*[types.int64] * 4), generate

    def kernel(job: Any, start: int, stop: int) -> int:
        given = array_at(job.program, int64)
        totals, first, second = given[0], given[1], given[2]
        for index in range(start, stop, _STEP):
            step(totals, first, second, index)
        return 0

    return kernel


def _load(array: Value, kind: str, index: Value) -> Value:
    stored = Pointer(array, FLOATS[kind].storage, index).load(None)
    return stored if kind == "float64" else FLOATS[kind].widen(stored).to(F64)
