"""Zeroing a block that is reused."""

from numpy import int32, uint8

from jitcore.cpu import Address, kernel
from jitcore.cpu.intrinsics import array_at, divide, invoke, record_at, stack_bytes
from jitcore.cpu.kernels import STREAMING_BYTES
from jitcore.cpu.pool.structs import HEADER, LAZY_BYTES, BlockHeader, PoolState

_SMALLEST_PAGE = 4096
_SPARSE = 16  # a page fault costs about as much as zeroing this many pages
_page_flags = stack_bytes(LAZY_BYTES // _SMALLEST_PAGE)


@kernel
def wipe(state: PoolState, data: Address, count: int) -> int:
    """Make the first `count` bytes of a large reused block read as zeros. Return 0 if it cannot.

    Pages that the last owner used are zeroed in place. If it used few, or the block is so large
    that zeroing must wait for the first touch, the pages go back to the system instead.
    """
    block = record_at(data - HEADER, BlockHeader)
    if block.mapped and state.discard_advice:
        discard, flags = count >= LAZY_BYTES, _page_flags()
        if not discard and int32(invoke(state.mincore, data, count, flags)) == 0:
            pages, resident = divide(count, state.page)[0], 0
            for page in range(pages):
                resident += array_at(flags, uint8)[page] & 1
            discard = resident * _SPARSE < pages
        # The whole block, since a part would split a huge page.
        if discard and not int32(invoke(state.madvise, data, block.capacity, state.discard_advice)):
            return 1
    if count >= LAZY_BYTES:
        return 0
    invoke(state.clear, 0, count, data, count >= STREAMING_BYTES)
    return 1
