"""What kernels need to share memory between threads: records by address, atomics, C calls."""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jitcore.cpu.intrinsics import intrinsic
from jitcore.cpu.simd import I64


def record_at(struct: type[ctypes.Structure]) -> Callable[..., Any]:
    """An intrinsic that gives the word fields of the `struct` at an address."""
    names = [field[0] for field in struct._fields_ if field[1] is ctypes.c_int64]
    offsets = [getattr(struct, name).offset for name in names]
    formats = [np.int64] * len(names)
    record = numba.from_dtype(np.dtype({"names": names, "formats": formats, "offsets": offsets}))

    def cast_address(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(record))

        return record(types.int64), generate

    return intrinsic(cast_address)


@intrinsic
def address_of(typing: Any, record: Any) -> Any:
    """Where a record is. A kernel's first argument is typed as one, whatever it points to."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], I64)

    return types.int64(record), generate


@intrinsic
def call_c(typing: Any, address: Any, values: Any) -> Any:
    """Call a function on a tuple of integers or pointers. Narrow an `int` result with `int32`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[1], len(values)), values, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        function = ir.FunctionType(I64, [I64] * len(words))
        return builder.call(builder.inttoptr(arguments[0], function.as_pointer()), words)

    return types.int64(types.int64, values), generate


@intrinsic
def exchange(typing: Any, address: Any, expected: Any, desired: Any) -> Any:
    """Atomically replace a word if it is `expected`, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.inttoptr(arguments[0], I64.as_pointer())
        return builder.extract_value(builder.cmpxchg(word, *arguments[1:], "acq_rel", "acquire"), 0)

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def publish(typing: Any, address: Any, value: Any) -> Any:
    """Store a word, after every earlier store of this thread."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = builder.inttoptr(arguments[0], I64.as_pointer())
        builder.store_atomic(arguments[1], word, "release", 8)

    return types.void(types.int64, types.int64), generate


@intrinsic
def observe(typing: Any, address: Any) -> Any:
    """Load a word, and see every store made before it was published."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate
