"""Writing a whole kernel in LLVM values, and handing it a record other than a Job."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitcore.cpu.compiler import JOB, KernelSource
from jitcore.cpu.simd import I8, I64, Pointer, Value

Fields = dict[str, Value]


def kernel_of(record: Any, body: Callable[[Fields, Value, Value], Value | None]) -> KernelSource:
    """The kernel that loads a `record` and runs `body(fields, start, stop)` for its status."""

    def define(typing: Any, job: Any, start: Any, stop: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = Value(builder, builder.ptrtoint(arguments[0], I64))
            fields = {
                name: Pointer(address, I64, address.like(index)).scalar()
                for index, (name, _) in enumerate(record._fields_)
            }
            status = body(fields, Value(builder, arguments[1]), Value(builder, arguments[2]))
            return I64(0) if status is None else status.ir

        return types.int64(JOB, types.int64, types.int64), generate

    emitted = intrinsic(define)

    def kernel(job: Any, start: int, stop: int) -> int:
        return emitted(job, start, stop)  # type: ignore[no-any-return]

    return kernel


@contextmanager
def loop(start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    """Emit the block as a loop over `range(start, stop, step)`."""
    builder = start.builder
    with cgutils.for_range_slice(builder, start.ir, stop.ir, I64(step)) as (index, _):
        yield Value(builder, index)


class Variable:
    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


def record_at(record: type[ctypes.Structure]) -> Any:
    """A function for kernels that sees a `record` at an address."""
    seen = numba.from_dtype(np.dtype(record))

    def define(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(seen))

        return seen(types.int64), generate

    return intrinsic(define)


def on_stack(size: int) -> Any:
    """A function for kernels that gives the address of `size` bytes, on a cache line."""

    def define(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            with builder.goto_entry_block():
                block = builder.alloca(I8, size)
            block.align = 64
            return builder.ptrtoint(block, I64)

        return types.int64(), generate

    return intrinsic(define)


def _address_of(typing: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], I64)

    return types.int64(JOB), generate


address_of = intrinsic(_address_of)
