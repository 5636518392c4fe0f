"""The allocator as C code calls it: without the GIL, from many threads."""

import ctypes
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

from jitcore import Pool
from jitcore.memory import PoolStats

CAP = 1 << 20


def callbacks(pool):
    """The handler's functions. ctypes releases the GIL round each call."""
    state = pool._arena._state

    def bind(address, *arguments):
        function = ctypes.CFUNCTYPE(c_void_p, c_void_p, *arguments)(address)
        return lambda *values: function(state.context, *values)

    return SimpleNamespace(
        malloc=bind(state.on_malloc, c_size_t),
        calloc=bind(state.on_calloc, c_size_t, c_size_t),
        realloc=bind(state.on_realloc, c_void_p, c_size_t),
        free=bind(state.on_free, c_void_p, c_size_t),
    )


@pytest.mark.parametrize("factors", [(1 << 32, 1 << 32), (2**63 + 1, 2), (2**64 - 1, 2**64 - 1)])
def test_a_size_that_overflows_is_refused(factors):
    pool = Pool()
    assert callbacks(pool).calloc(*factors) is None
    assert pool.stats() == PoolStats()


def test_null_pointers_and_wrong_sizes():
    pool = Pool()
    c = callbacks(pool)
    c.free(None, 8)
    c.free(c.realloc(None, 64), 12345)
    assert pool.stats() == PoolStats(0, 1, 0, 64, 64)


def test_threads_allocate_and_free_each_others_blocks():
    pool, shared, rounds = Pool(CAP), deque(), 1500
    c = callbacks(pool)

    def work(mark):
        draw = random.Random(mark)
        for step in range(rounds):
            size = draw.choice([8, 100, 5000, 150_000])
            address = c.calloc(size, 1)
            assert ctypes.string_at(address, size) == bytes(size)
            ctypes.memset(address, mark, size)
            shared.append((address, size, mark, pool.zeros(size, np.uint8)))
            if step >= 10:
                address, size, owner, array = shared.popleft()
                assert ctypes.string_at(address, size) == bytes([owner]) * size
                assert not array.any()
                c.free(address, size)
            assert pool.stats().bytes_cached <= CAP
            if step % 500 == 0:
                pool.trim()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [1, 2, 3, 4]))
    while shared:
        c.free(*shared.pop()[:2])
    stats = pool.stats()
    assert (stats.hits + stats.misses, stats.bytes_in_use) == (2 * 4 * rounds, 0)
    assert pool.trim() == stats.bytes_cached
