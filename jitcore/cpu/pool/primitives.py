"""What an allocator needs beyond Numba's own operations."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from jitcore.cpu.intrinsics import intrinsic
from jitcore.cpu.pool.structs import Block, Link, State
from jitcore.cpu.sharing import record_at
from jitcore.cpu.simd import I1, I8, I64, Pointer, Value

state_at, block_at, link_at = record_at(State), record_at(Block), record_at(Link)


@intrinsic
def bit_length(typing: Any, value: Any) -> Any:
    """`int.bit_length` of a number that is not negative."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(I64(64), builder.ctlz(arguments[0], I1(0)))

    return types.int64(types.int64), generate


def stack_bytes(count: int) -> Callable[..., Any]:
    """An intrinsic that gives the address of `count` bytes in its caller's frame."""

    def reserve(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.ptrtoint(cgutils.alloca_once(builder, I8, count), I64)

        return types.int64(), generate

    return intrinsic(reserve)


@intrinsic
def stream_zero_line(typing: Any, address: Any) -> Any:
    """Zero 64 aligned bytes without bringing them into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = Value(builder, arguments[0])
        Pointer(line, I64, line.like(0)).store(line.constant(I64, 0, 8), streaming=True)

    return types.void(types.int64), generate
