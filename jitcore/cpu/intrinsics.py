"""What kernels can call beyond Numba's own operations: raw memory, atomics and C functions."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jitcore.cpu.arguments import Elements
from jitcore.cpu.helpers import emitter
from jitcore.cpu.simd import I1, I8, I32, I64, Pointer, Value, call, llvm_type, on_stack

# Floats this large are one apart: adding it rounds to even on any CPU, and leaves the integer in
# the low bits. Subtracting it again gives the integer as a float.
ROUNDER = np.float32(1.5 * 2**23)
_DEFAULT_FLOAT_MODE = 0x1F80  # MXCSR: round to nearest, keep subnormals, trap nothing


@emitter(lambda dtype: Elements[dtype])  # type: ignore[valid-type]
def array_at(builder: Any, address: Value, dtype: type) -> Value:
    """The `Elements` of a NumPy type at an address."""
    return address


@emitter(lambda record: record)
def record_at(builder: Any, address: Value, record: type) -> Value:
    """The instance of a `Record` class at an address."""
    return address


@emitter(lambda record: record)
def new_record(builder: Any, record: Any) -> Value:
    """An uninitialized instance of a `Record` class, which lasts until the kernel returns."""
    return on_stack(builder, ctypes.sizeof(record))


def stack_bytes(count: int) -> Callable[[], int]:
    """A function for kernels that gives the address of `count` bytes, like `new_record`'s."""
    return emitter(int)(lambda builder: on_stack(builder, count))


@emitter(lambda dtype: dtype)
def reinterpret(builder: Any, value: Value, dtype: type) -> Value:
    """The bits of a number as a NumPy type of the same size."""
    return value


@emitter((int, int))
def divide(builder: Any, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """A faster `divmod`, for a dividend that is not negative and a positive divisor."""
    operands = dividend.ir, divisor.ir
    return Value(builder, builder.udiv(*operands)), Value(builder, builder.urem(*operands))


@emitter(int)
def bit_length(builder: Any, value: Value) -> Value:
    """`int.bit_length` of a number that is not negative."""
    return value.like(64) - value.wrap(builder.ctlz(value.ir, llvm_type(I1)(0)))


@emitter(int)
def invoke(builder: Any, function: Value, *arguments: Any) -> Value:
    """Call a `Function` on integers, `Elements` and records. Narrow a C `int` result with `int32`.

    A kernel that is called so is compiled once and on its own, where a helper would be inlined.
    """
    words = [getattr(argument, "address", argument).to(I64).ir for argument in arguments]
    return function.wrap(call(builder, function, llvm_type(I64), *words))


@emitter()
def copy_bytes(builder: Any, target: Value, source: Value, count: Value) -> None:
    """`memcpy`."""
    pointers = (Pointer(address, I8).ir for address in (target, source))
    call(builder, "llvm.memcpy.p0.p0.i64", None, *pointers, count.ir, llvm_type(I1)(0))


@emitter()
def stream_zero_line(builder: Any, line: Value) -> None:
    """Zero 64 aligned bytes without bringing them into the cache."""
    Pointer(line, I64).store(line.constant(I64, 0, 8), streaming=True)


@emitter(int)
def exchange(builder: Any, address: Value, expected: Value, desired: Value) -> Value:
    """Atomically replace a word if it is `expected`, and return what it was."""
    word = Pointer(address, I64).ir
    outcome = builder.cmpxchg(word, expected.ir, desired.ir, "acq_rel", "acquire")
    return Value(builder, builder.extract_value(outcome, 0))


@emitter()
def publish(builder: Any, address: Value, value: Value) -> None:
    """Store a word, after every earlier store of this thread."""
    builder.store_atomic(value.ir, Pointer(address, I64).ir, "release", 8)


@emitter(int)
def observe(builder: Any, address: Value) -> Value:
    """Load a word, and see every store made before it was published."""
    return Value(builder, builder.load_atomic(Pointer(address, I64).ir, "acquire", 8))


def _is_x86(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("x86_64"))


def emit_store_fence(builder: Any) -> None:
    """Make streaming stores visible to other threads. Each call from Python ends with this."""
    if _is_x86(builder):
        call(builder, "llvm.x86.sse.sfence", None)
    else:
        builder.fence("seq_cst")


finish_stores = emitter()(emit_store_fence)


@contextmanager
def default_float_mode(builder: Any) -> Iterator[None]:
    """Emit the block to run in IEEE's default mode, which another library may have changed.

    Only x86 is covered.
    """
    if not _is_x86(builder):
        yield
        return
    callers, default = (builder.alloca(llvm_type(I32)) for _ in range(2))
    builder.store(llvm_type(I32)(_DEFAULT_FLOAT_MODE), default)

    def transfer(instruction: str, slot: Any) -> None:
        pointer = builder.bitcast(slot, llvm_type(I8).as_pointer())
        call(builder, f"llvm.x86.sse.{instruction}", None, pointer)

    transfer("stmxcsr", callers)
    transfer("ldmxcsr", default)
    yield
    transfer("ldmxcsr", callers)
