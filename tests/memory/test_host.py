import asyncio
import contextvars
import copy
import gc
import pickle
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import jitcore
from jitcore import Pool
from jitcore.cpu.pool import arena, system
from jitcore.memory import PoolStats, block_size, host

KB, MB = 1 << 10, 1 << 20


def allocations(pool):
    stats = pool.stats()
    return stats.hits + stats.misses


def serving(*pools):
    """The pool that NumPy allocates from at this point, or None."""
    before = [pool.stats().bytes_in_use for pool in pools]
    array = np.empty(1000)
    used = [p for p, old in zip(pools, before, strict=True) if p.stats().bytes_in_use > old]
    assert bool(used) == (get_handler_name(array) == "jitcore")
    return used[0] if used else None


@pytest.mark.parametrize("name", ["zeros", "empty"])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((5,), {}),
        (((),), {}),
        (((3, 0), np.int8), {}),
        (([2, 3], "f4", "F"), {}),
        ((), {"shape": (2, 3), "dtype": "U3", "order": "F"}),
        ((4, [("a", "i1"), ("b", "O")]), {"like": np.empty(1)}),
        ((4, np.dtypes.StringDType()), {"device": "cpu"}),
    ],
)
def test_arrays_are_those_of_numpy(name, arguments, options):
    expected = getattr(np, name)(*arguments, **options)
    for source in (Pool(), jitcore):
        a = getattr(source, name)(*arguments, **options)
        assert type(a) is np.ndarray and a.flags.owndata and a.ctypes.data % 64 == 0
        assert (a.shape, a.dtype, a.strides) == (expected.shape, expected.dtype, expected.strides)
        assert name == "empty" or a.tolist() == expected.tolist()
        assert get_handler_name(a) == "jitcore" != get_handler_name()


@pytest.mark.parametrize("name", ["zeros", "empty"])
@pytest.mark.parametrize("shape", [-1, (2, -3), 1 << 58, (1 << 60) - 1, (1 << 40,) * 2, 1.5, "a"])
def test_unfit_shapes_raise_numpys_errors(name, shape):
    pool = Pool()
    with pytest.raises((ValueError, TypeError, MemoryError)) as expected:
        getattr(np, name)(shape)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        getattr(pool, name)(shape)
    assert pool.stats() == PoolStats()


def test_a_block_returns_when_its_last_view_dies():
    pool = Pool()
    view = pool.empty(1000, np.uint8)[10:]
    address = view.ctypes.data - 10
    assert pool.stats() == PoolStats(0, 1, 1024, 0, 1024)
    del view
    assert pool.stats() == PoolStats(0, 1, 0, 1024, 1024)
    assert pool.empty(900, np.uint8).ctypes.data == address
    assert (pool.stats().hit_rate, PoolStats().hit_rate) == (0.5, 0)
    assert (pool.trim(), pool.trim(), pool.stats().bytes_cached) == (1024, 0, 0)


def test_size_classes_waste_under_a_quarter():
    pool = Pool(0)
    edges = [(quarters << bits) + step for bits in range(23) for quarters in range(4, 8)
             for step in (-1, 0, 1)]  # fmt: skip
    for size in [1, 2, *edges]:
        array = pool.empty(size, np.uint8)
        assert array.nbytes <= pool.stats().bytes_in_use == block_size(size) < 1.25 * size


def test_the_least_recently_used_block_goes_first():
    pool = Pool(7 * KB)
    for size in (1, 2, 4, 1, 3, 100):  # the last is over the cap, and must evict nothing
        pool.empty(size * KB, np.uint8)
    assert pool.stats().bytes_cached == (1 + 3) * KB


@pytest.mark.parametrize("size", [1, 999, 200 * KB, MB + 1, 3 * MB, 17 * MB + 3, 33 * MB])
@pytest.mark.parametrize("written", [slice(None), slice(-1, None)], ids=["all", "one byte"])
def test_reused_zeros_never_show_old_data(size, written):
    pool = Pool(64 * MB)
    pool.empty(size, np.uint8)[written] = 255
    assert not pool.zeros(size, np.uint8).any()
    assert sys.platform != "linux" or pool.stats().hits == 1


@pytest.mark.parametrize("size", [3 * MB, 33 * MB])
def test_zeros_where_the_system_cannot_discard_or_map(size):
    for field in ("discard_advice", "map_flags"):
        pool = Pool(64 * MB)
        setattr(pool._arena._state, field, 0)
        pool.empty(size, np.uint8).fill(255)
        a = pool.zeros(size, np.uint8)
        assert not a.any() and a.ctypes.data % 64 == 0
        assert (allocations(pool), pool.stats().bytes_in_use) == (2, block_size(size))


def test_object_arrays_start_clean_and_release_their_items():
    pool, item = Pool(), object()
    pool.empty(80, np.uint8).fill(255)
    a = pool.empty(10, object)
    assert a.tolist() == [None] * 10 and pool.stats().hits == 1
    references = sys.getrefcount(item)
    a.fill(item)
    del a
    assert sys.getrefcount(item) == references


def test_resize_keeps_the_data_and_the_accounts():
    pool = Pool()
    a = pool.empty(100, np.uint8)
    a[:] = np.arange(100)
    for size in (101, 5000, 3 * MB, 100):
        a.resize(size, refcheck=False)
        assert a[:100].tolist() == list(range(100)) and not a[100:].any()
        assert (a.ctypes.data % 64, pool.stats().bytes_in_use) == (0, block_size(size))
    with pytest.raises(MemoryError):
        a.resize(1 << 60, refcheck=False)
    assert a.tolist() == list(range(100))


@pytest.mark.parametrize("separator", ["", " "])
def test_arrays_that_grow_while_they_are_read(tmp_path, separator):
    values, pool = np.arange(20_000), Pool()
    values.tofile(tmp_path / "values", separator)
    with pool:
        read = np.fromfile(tmp_path / "values", values.dtype, sep=separator)
        iterated = np.fromiter(iter(range(20_000)), values.dtype)
    assert np.array_equal(read, values) and np.array_equal(iterated, values)
    del read, iterated
    assert pool.stats().bytes_in_use == 0 < allocations(pool)


def test_with_blocks_nest_and_unwind_on_errors():
    a, b = Pool(), Pool()
    with a as entered:
        with pytest.raises(KeyError), b:
            with a:
                assert serving(a, b) is a is entered
            assert serving(a, b) is b
            raise KeyError
        assert serving(a, b) is a
    assert serving(a, b) is None


def test_generators_may_leave_out_of_order_or_elsewhere():
    def inside(pool):
        with pool:
            yield

    a, b = Pool(), Pool()
    first, second, foreign = inside(a), inside(b), inside(a)
    contextvars.Context().run(next, foreign)
    next(first), next(second)
    first.close()
    foreign.close()
    assert serving(a, b) is b
    second.close()
    assert serving(a, b) is None


def test_each_thread_has_its_own_with_blocks():
    pool, barrier = Pool(), threading.Barrier(3, timeout=60)

    def work(enters):
        if not enters:
            barrier.wait()
            return get_handler_name(), get_handler_name()
        with pool:
            barrier.wait()
            inside = get_handler_name()
        return inside, get_handler_name()

    with ThreadPoolExecutor(3) as threads:
        seen = list(threads.map(work, [True, False, True]))
    plain = get_handler_name()
    assert seen == [("jitcore", plain), (plain, plain), ("jitcore", plain)]


def test_each_task_has_its_own_with_blocks():
    pools = Pool(), Pool()

    async def task(pool, turns):
        with pool:
            for _ in range(turns):
                await asyncio.sleep(0)
                assert serving(*pools) is pool
        return serving(*pools)

    async def main():
        return await asyncio.gather(task(pools[0], 1), task(pools[1], 2), task(pools[0], 3))

    assert asyncio.run(main()) == [None] * 3


def test_an_array_outlives_its_pool_which_stops_caching():
    pool = Pool()
    a, native = pool.zeros(1000), pool._arena
    pool.empty(50)
    del pool
    gc.collect()
    assert PoolStats(*native.counters()).bytes_cached == 0
    del native
    a.resize(100_000, refcheck=False)
    assert not a.any()


def test_a_copy_is_a_new_pool():
    pool = Pool(12345)
    pool.empty(5)
    for other in (copy.copy(pool), pickle.loads(pickle.dumps(pool))):
        assert (other.max_cached_bytes, other.stats()) == (12345, PoolStats())


def test_kernel_outputs_come_from_the_default_pool():
    q = jitcore.quantize(np.ones(5000, np.float32))
    jitcore.dequantize(q)
    before = jitcore.default_pool().stats()
    assert get_handler_name(jitcore.dequantize(q)) == "jitcore"
    assert jitcore.default_pool().stats().hits == before.hits + 1


def test_without_the_allocator_it_says_so_once_and_uses_numpys(monkeypatch):
    monkeypatch.setattr(system, "_KNOWN_ABI", 99)
    monkeypatch.setattr(arena, "_common", arena._Common)
    host._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pool, other = Pool(), Pool()
    assert ["C interface has version" in str(warning.message) for warning in caught] == [True]
    with other:
        assert pool.zeros(3).tolist() == [0, 0, 0] and get_handler_name() != "jitcore"
    assert (pool.stats(), pool.trim()) == (PoolStats(), 0)
