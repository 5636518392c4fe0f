"""Kernels that fold a range of elements into a few vectors, their totals.

`job.program` points to three addresses: of the totals, and of the arrays.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numpy import int64

from jitcore.cpu.compiler import KernelSource
from jitcore.cpu.floats import FLOATS
from jitcore.cpu.intrinsics import array_at, intrinsic
from jitcore.cpu.simd import F32, F64, I64, LANES, Pointer, Value
from jitcore.cpu.spans import Groups, Step
from jitcore.cpu.sweeps import decoder, prefetch, walk_codes
from jitcore.formats import FORMATS

_VECTORS = 4  # between two stores of the totals
_STEP = _VECTORS * LANES

_Fold = Callable[[list[Value], list[Value]], list[Value]]


def extremes(kind: str) -> KernelSource:
    """The totals are the least, the greatest, and NaN if there is one.

    They are float32, unless the array is wider.
    """

    def fold(totals: list[Value], loaded: list[Value]) -> list[Value]:
        (low, high, nan), (x,) = totals, loaded
        return [x.at_most(low), x.at_least(high), x.equals(x).where(nan, x)]

    return _folding(fold, 3, F64 if kind == "float64" else F32, kind)


def sums_of_squares(first: str, second: str) -> KernelSource:
    """The totals are those of the first array, and of the difference, in float64."""
    return _folding(_add_squares, 2, F64, first, second)


def rounding_sums(kind: str, columns: bool, format_name: str) -> KernelSource:
    """`sums_of_squares` of the job's values and of what `sweeps.decode` would write.

    This one runs under the driver, as a sweep does, and `job.error` points to its totals.
    """
    format = FORMATS[format_name]

    def operation(groups: Groups) -> Step:
        decoded = decoder(groups, format)

        def step(index: Value, count: Value | None) -> None:
            prefetch(groups, kind, index)
            x = _load(groups.field("values"), kind, index, F64, count)
            y = _widened(FLOATS[kind].narrow(decoded(index, count)), kind, F64)
            if count is not None:
                y = count.first_lanes(LANES).where(y, 0)
            slots = _slots(groups.field("error"), F64, 2)
            totals = _add_squares([slot.load(None) for slot in slots], [x, y])
            for slot, total in zip(slots, totals, strict=True):
                slot.store(total)

        return step

    return walk_codes(operation, columns, format)


def _add_squares(totals: list[Value], loaded: list[Value]) -> list[Value]:
    (signal, noise), (x, y) = totals, loaded
    difference = x - y
    return [signal + x * x, noise + difference * difference]


def _folding(fold: _Fold, count: int, element: Any, *kinds: str) -> KernelSource:
    @intrinsic
    def step(typing: Any, totals: Any, first: Any, second: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address, *arrays, start = (Value(builder, argument) for argument in arguments)
            slots = _slots(address, element, count)
            held = [slot.load(None) for slot in slots]
            for offset in range(0, _STEP, LANES):
                pairs = zip(arrays, kinds, strict=False)
                loaded = [_load(array, kind, start + offset, element) for array, kind in pairs]
                held = fold(held, loaded)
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


def _slots(address: Value, element: Any, count: int) -> list[Pointer]:
    starts = (address.constant(I64, LANES * slot, None) for slot in range(count))
    return [Pointer(address, element, start) for start in starts]


def _load(array: Value, kind: str, index: Value, element: Any, count: Value | None = None) -> Value:
    return _widened(Pointer(array, FLOATS[kind].storage, index).load(count), kind, element)


def _widened(stored: Value, kind: str, element: Any) -> Value:
    return stored if kind == "float64" else FLOATS[kind].widen(stored).to(element)
