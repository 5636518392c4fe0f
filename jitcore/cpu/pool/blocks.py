"""Kernels that get blocks from the system and give them back.

A pool is passed as the address of its `State`, and a block as the address of its data.
"""

from typing import Any

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.pool.locking import lock
from jitcore.cpu.pool.primitives import block_at, link_at, state_at
from jitcore.cpu.pool.structs import AGE_LINK, ALIGNMENT, BY_AGE, HEADER, HUGE_PAGE, MAPPED_BYTES
from jitcore.cpu.sharing import address_of, call_c, publish


@helper
def uncache(state: Any, header: int) -> None:
    """Take a block out of both of its rings, under the lock."""
    block = block_at(header)
    link_at(block.class_previous).next = block.class_next
    link_at(block.class_next).previous = block.class_previous
    link_at(block.age_previous).next = block.age_next
    link_at(block.age_next).previous = block.age_previous
    state.cached -= block.capacity


@helper
def release(state: Any, header: int) -> None:
    """Give a block that is in no ring back to the system."""
    block = block_at(header)
    if block.mapped:
        call_c(state.munmap, (block.base, block.mapped))
    else:
        call_c(state.free, (block.base,))


def obtain() -> KernelSource:
    """A new block of `capacity` bytes, zeroed if asked, or 0 if the system has none."""

    def kernel(pool: Any, capacity: int, zeroed: int) -> int:
        state = state_at(address_of(pool))
        base, mapped, data = -1, 0, 0
        if capacity >= MAPPED_BYTES:
            # The header has a small page to itself, so that writing it touches none of the data.
            huge = capacity >= HUGE_PAGE and state.huge_advice != 0
            alignment = HUGE_PAGE if huge else state.page
            mapped = capacity + alignment
            base = call_c(state.mmap, (0, mapped, state.protection, state.map_flags, -1, 0))
            data = (base + alignment) & -alignment
            if huge and base != -1:
                call_c(state.madvise, (data, capacity, state.huge_advice))
        if base == -1:  # small, or the process is at its limit of mappings
            mapped, padded = 0, capacity + HEADER + ALIGNMENT - 1
            base = call_c(state.calloc, (1, padded)) if zeroed else call_c(state.malloc, (padded,))
            if base == 0:
                return 0
            data = (base + HEADER + ALIGNMENT - 1) & -ALIGNMENT
        block = block_at(data - HEADER)
        block.capacity, block.base, block.mapped = capacity, base, mapped
        return data

    return kernel


def evict() -> KernelSource:
    """Release cached blocks, least recently used first, until at most `limit` bytes remain."""

    def kernel(pool: Any, limit: int, _: int) -> int:
        state, released = state_at(address_of(pool)), 0
        while True:
            unlocked = lock(state)
            if state.cached <= limit:
                publish(state.lock, unlocked)
                return released
            header = link_at(address_of(pool) + BY_AGE).previous - AGE_LINK
            uncache(state, header)
            publish(state.lock, unlocked)
            released += block_at(header).capacity
            release(state, header)

    return kernel
