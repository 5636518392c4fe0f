"""Kernels that get blocks from the system and give them back.

A block is passed as the address of its data, or of its header where that is named.
"""

from jitcore.cpu import helper, kernel
from jitcore.cpu.intrinsics import invoke, publish, record_at
from jitcore.cpu.pool.locking import lock
from jitcore.cpu.pool.structs import (
    AGE_LINK,
    ALIGNMENT,
    BY_AGE,
    HEADER,
    HUGE_PAGE,
    MAPPED_BYTES,
    BlockHeader,
    PoolState,
    RingLink,
)


@helper
def uncache(state: PoolState, header: int) -> None:
    """Take a block out of both of its rings, under the lock."""
    block = record_at(header, BlockHeader)
    record_at(block.class_previous, RingLink).next = block.class_next
    record_at(block.class_next, RingLink).previous = block.class_previous
    record_at(block.age_previous, RingLink).next = block.age_next
    record_at(block.age_next, RingLink).previous = block.age_previous
    state.cached -= block.capacity


@helper
def release(state: PoolState, header: int) -> None:
    """Give a block that is in no ring back to the system."""
    block = record_at(header, BlockHeader)
    if block.mapped:
        invoke(state.munmap, block.base, block.mapped)
    else:
        invoke(state.free, block.base)


@kernel
def obtain(state: PoolState, capacity: int, zeroed: bool) -> int:
    """A new block of `capacity` bytes, zeroed if asked, or 0 if the system has none."""
    base, mapped, data = -1, 0, 0
    if capacity >= MAPPED_BYTES:
        # The header has a small page to itself, so that writing it touches none of the data.
        huge = capacity >= HUGE_PAGE and state.huge_advice != 0
        alignment = HUGE_PAGE if huge else state.page
        mapped = capacity + alignment
        base = invoke(state.mmap, 0, mapped, state.protection, state.map_flags, -1, 0)
        data = (base + alignment) & -alignment
        if huge and base != -1:
            invoke(state.madvise, data, capacity, state.huge_advice)
    if base == -1:  # small, or the process is at its limit of mappings
        mapped, padded = 0, capacity + HEADER + ALIGNMENT - 1
        base = invoke(state.calloc, 1, padded) if zeroed else invoke(state.malloc, padded)
        if base == 0:
            return 0
        data = (base + HEADER + ALIGNMENT - 1) & -ALIGNMENT
    block = record_at(data - HEADER, BlockHeader)
    block.capacity, block.base, block.mapped = capacity, base, mapped
    return data


@kernel
def evict(state: PoolState, limit: int) -> int:
    """Release cached blocks, least recently used first, until at most `limit` bytes remain."""
    released = 0
    while True:
        unlocked = lock(state)
        if state.cached <= limit:
            publish(state.lock, unlocked)
            return released
        header = record_at(state.address + BY_AGE, RingLink).previous - AGE_LINK
        uncache(state, header)
        publish(state.lock, unlocked)
        released += record_at(header, BlockHeader).capacity
        release(state, header)
