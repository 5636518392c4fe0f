"""The kernels that NumPy and Python call. None needs the GIL.

On 64-bit platforms each of NumPy's callbacks fits a kernel's signature: a pointer and two words.
"""

from typing import Any

from numpy import int64

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.intrinsics import array_at, divide
from jitcore.cpu.pool import sizes
from jitcore.cpu.pool.blocks import release, uncache
from jitcore.cpu.pool.locking import lock
from jitcore.cpu.pool.primitives import bit_length, block_at, link_at, state_at
from jitcore.cpu.pool.sizes import LARGEST
from jitcore.cpu.pool.structs import (
    AGE_LINK,
    BY_AGE,
    BY_CLASS,
    COUNTERS,
    FIRST_COUNTER,
    HEADER,
    LINK,
    PROBED_BYTES,
)
from jitcore.cpu.sharing import address_of, call_c, publish

_classify = helper(sizes.classify)
_COUNTERS = len(COUNTERS)


@helper
def _push(anchor: int, link: int) -> None:
    newest = link_at(anchor).next
    link_at(link).next, link_at(link).previous = newest, anchor
    link_at(newest).previous = link_at(anchor).next = link


def allocate(zeroed: bool) -> KernelSource:
    """`calloc(count, itemsize)` if `zeroed`, else `malloc(count)`, which has no third argument."""

    def kernel(context: Any, count: int, itemsize: int) -> int:
        pool = address_of(context)
        state, size = state_at(pool), count * itemsize if zeroed else count
        if zeroed and (count | itemsize) >> 31 and count and itemsize:  # the product may wrap
            size = size if count > 0 and 0 < itemsize <= divide(LARGEST, count)[0] else -1
        if not 0 <= size <= LARGEST:
            return 0
        size = max(size, 1)
        index, capacity = _classify(size, bit_length(size - 1))
        anchor = pool + BY_CLASS + index * LINK

        unlocked = lock(state)
        header: int = link_at(anchor).next
        if header != anchor:
            uncache(state, header)
            state.hits += 1
            state.in_use += capacity
            state.peak = max(state.peak, state.in_use)
            publish(state.lock, unlocked)
            data = header + HEADER
            if not zeroed:
                return data
            if size < PROBED_BYTES:
                call_c(state.memset, (data, 0, size))
                return data
            if call_c(state.wipe, (pool, data, size)):
                return data
            release(state, header)  # it is a miss after all
            unlocked = lock(state)
            state.hits -= 1
            state.in_use -= capacity
        publish(state.lock, unlocked)

        fresh: int = call_c(state.obtain, (pool, capacity, zeroed))
        if fresh == 0 and call_c(state.evict, (pool, 0, 0)):
            fresh = call_c(state.obtain, (pool, capacity, zeroed))
        if fresh:
            unlocked = lock(state)
            state.misses += 1
            state.in_use += capacity
            state.peak = max(state.peak, state.in_use)
            publish(state.lock, unlocked)
        return fresh

    return kernel


def free() -> KernelSource:
    """Cache a block. NumPy's idea of its size is not always right, so the header's is used."""

    def kernel(context: Any, data: int, _: int) -> int:
        if data == 0:
            return 0
        pool, header = address_of(context), data - HEADER
        state, capacity = state_at(pool), block_at(header).capacity
        index = _classify(capacity, bit_length(capacity - 1))[0]
        while True:
            unlocked = lock(state)
            room = state.cap - capacity
            if room < 0 or state.cached <= room:
                break
            publish(state.lock, unlocked)  # evict first, so that the cap holds at every moment
            call_c(state.evict, (pool, room, 0))
        state.in_use -= capacity
        if room >= 0:
            _push(pool + BY_CLASS + index * LINK, header)
            _push(pool + BY_AGE, header + AGE_LINK)
            state.cached += capacity
        publish(state.lock, unlocked)
        if room < 0:
            release(state, header)
        return 0

    return kernel


def reallocate() -> KernelSource:
    """`realloc`: in place within a size class. On failure the old block stays as it was."""

    def kernel(context: Any, data: int, size: int) -> int:
        pool = address_of(context)
        state, capacity = state_at(pool), block_at(data - HEADER).capacity if data else 0
        if 0 < size <= capacity and _classify(size, bit_length(size - 1))[1] == capacity:
            return data
        moved: int = call_c(state.on_malloc, (pool, size, 0))
        if moved and data:
            call_c(state.memcpy, (moved, data, min(size, capacity)))
            call_c(state.on_free, (pool, data, 0))
        return moved

    return kernel


def control() -> KernelSource:
    """Under the lock: copy the counters to `counters` unless 0, and add `forks` to the lock."""

    def kernel(context: Any, counters: int, forks: int) -> int:
        pool = address_of(context)
        state = state_at(pool)
        unlocked = lock(state)
        if counters:
            for index in range(_COUNTERS):
                array_at(counters, int64)[index] = array_at(pool + FIRST_COUNTER, int64)[index]
        publish(state.lock, max(unlocked + forks, 0))
        return 0

    return kernel


def destroy(pointer_offset: str) -> KernelSource:
    """The destructor of a handler's capsule, which runs once no array or context refers to it."""
    offset = int(pointer_offset)

    def kernel(capsule: Any, _: int, __: int) -> int:
        pool = array_at(address_of(capsule) + offset, int64)[0]
        state = state_at(pool)
        call_c(state.evict, (pool, 0, 0))
        call_c(state.free, (pool,))
        return 0

    return kernel
