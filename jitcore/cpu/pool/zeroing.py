"""Kernels that zero memory."""

from typing import Any

from numpy import int32, uint8

from jitcore.cpu.compiler import KernelSource
from jitcore.cpu.intrinsics import array_at, divide, finish_stores
from jitcore.cpu.pool.primitives import block_at, stack_bytes, state_at, stream_zero_line
from jitcore.cpu.pool.structs import HEADER, LAZY_BYTES, STREAMING_BYTES
from jitcore.cpu.sharing import address_of, call_c

_SMALLEST_PAGE = 4096
_SPARSE = 16  # a page fault costs about as much as zeroing this many pages
_page_flags = stack_bytes(LAZY_BYTES // _SMALLEST_PAGE)


def clear() -> KernelSource:
    """Zero `count` bytes at any address, with streaming stores if asked."""

    def kernel(memory: Any, count: int, streaming: int) -> int:
        start = address_of(memory)
        head = min(-start & 63, count) if streaming else count
        tail = head + ((count - head) & -64)
        data = array_at(start, uint8)
        for index in range(head):
            data[index] = 0
        for line in range((tail - head) >> 6):
            stream_zero_line(start + head + 64 * line)
        for index in range(tail, count):
            data[index] = 0
        finish_stores()
        return 0

    return kernel


def wipe() -> KernelSource:
    """Make the first `count` bytes of a large reused block read as zeros. Return 0 if it cannot.

    Pages that the last owner used are zeroed in place. If it used few, or the block is so large
    that zeroing must wait for the first touch, the pages go back to the system instead.
    """

    def kernel(pool: Any, data: int, count: int) -> int:
        state, block = state_at(address_of(pool)), block_at(data - HEADER)
        if block.mapped and state.discard_advice:
            discard, flags = count >= LAZY_BYTES, _page_flags()
            if not discard and int32(call_c(state.mincore, (data, count, flags))) == 0:
                pages, resident = divide(count, state.page)[0], 0
                for page in range(pages):
                    resident += array_at(flags, uint8)[page] & 1
                discard = resident * _SPARSE < pages
            whole = (data, block.capacity, state.discard_advice)  # a part would split a huge page
            if discard and int32(call_c(state.madvise, whole)) == 0:
                return 1
        if count >= LAZY_BYTES:
            return 0
        call_c(state.clear, (data, count, count >= STREAMING_BYTES))
        return 1

    return kernel
