"""What scalar kernels need beyond Numba's own operations."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from jitcore.cpu.compiler import JOB, target_triple
from jitcore.cpu.simd import I8, I32, I64, call

_X86 = target_triple().startswith("x86_64")
DEFAULT_FLOAT_MODE = 0x1F80  # MXCSR: round to nearest, keep subnormals, trap nothing


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's decorator, typed."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


@intrinsic
def array_at(typing: Any, address: Any, dtype: Any) -> Any:
    """An unchecked array of `dtype` at an address."""
    pointer = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), generate


@intrinsic
def reinterpret(typing: Any, value: Any, dtype: Any) -> Any:
    """The bits of a number as another type of the same size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return dtype.instance_type(value, dtype), generate


@intrinsic
def divide(typing: Any, dividend: Any, divisor: Any) -> Any:
    """`divmod` for a dividend that is not negative and a positive divisor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = builder.udiv(*arguments), builder.urem(*arguments)
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), generate


@intrinsic
def call_kernel(typing: Any, address: Any, job: Any, start: Any, stop: Any) -> Any:
    """Call another kernel by its address, so that each is compiled once and on its own."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = ir.FunctionType(I64, [argument.type for argument in arguments[1:]])
        return builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arguments[1:])

    return types.int64(types.int64, JOB, types.int64, types.int64), generate


@intrinsic
def swap_float_mode(typing: Any, mode: Any) -> Any:
    """Set this thread's floating-point mode and return the old one. Only x86 is covered."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _X86:
            return arguments[0]
        old, new = cgutils.alloca_once(builder, I32), cgutils.alloca_once(builder, I32)
        builder.store(arguments[0], new)
        for name, slot in (("stmxcsr", old), ("ldmxcsr", new)):
            pointer = builder.bitcast(slot, I8.as_pointer())
            call(builder, f"llvm.x86.sse.{name}", ir.VoidType(), pointer)
        return builder.load(old)

    return types.int32(types.int32), generate


@intrinsic
def finish_stores(typing: Any) -> Any:
    """Make streaming stores visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if _X86:
            call(builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            builder.fence("seq_cst")

    return types.void(), generate
