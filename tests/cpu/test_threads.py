"""The thread pool, under Python tasks and under kernels."""

import ctypes
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitcore.cpu import Function, get_num_threads, kernel, run_tasks, set_num_threads
from jitcore.cpu.intrinsics import invoke
from jitcore.cpu.threads import default_num_threads
from jitcore.errors import InvalidType, InvalidValue
from jitcore.quant import quantize
from jitcore.support import cgroups
from tests.cpu.kit import num_threads, run
from tests.quant.cases import as_if_large, assert_same_tensor


def test_the_call_wins_over_the_environment():
    script = "from jitcore.cpu import *; print(get_num_threads()); set_num_threads(3)"
    assert run(script + "; print(get_num_threads())", JITCORE_NUM_THREADS=7).split() == ["7", "3"]
    with num_threads(np.int64(3)):
        assert get_num_threads() == 3


@pytest.mark.parametrize("text", ["0", "-1", "many", "1.5"])
def test_an_unfit_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("JITCORE_NUM_THREADS", text)
    with pytest.raises(InvalidValue, match=f"JITCORE_NUM_THREADS is '{text}'"):
        default_num_threads()


@pytest.mark.parametrize(
    ("n", "error"), [(0, InvalidValue), (2.0, InvalidType), (True, InvalidType)]
)
def test_an_unfit_count(n, error):
    with pytest.raises(error, match=f"got {n}"):
        set_num_threads(n)


@pytest.mark.parametrize(("quotas", "expected"), [([], 4), ([3, 9], 3)])
def test_the_default_is_the_least_of_affinity_and_quotas(monkeypatch, quotas, expected):
    monkeypatch.delenv("JITCORE_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6}, raising=False)
    monkeypatch.setattr(cgroups, "cpu_limits", lambda: quotas)
    assert default_num_threads() == expected


@kernel
def call_back(start: int, stop: int, function: Function, thread: int) -> int:
    return invoke(function, thread, start, stop)


def split(work, count, threads):
    """Have a kernel call `work(thread, start, stop)`, whose result is the kernel's."""
    callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(work)
    return call_back.split(
        count, callback, work=1 << 24, threads=threads, per_thread=range(threads)
    )


def meet_in_a_kernel(threads):
    """The threads that ran it. Succeeds only if that many work at once."""
    barrier, met = threading.Barrier(threads, timeout=20), {}

    def work(thread, start, stop):
        met[thread] = threading.get_ident()
        barrier.wait()
        return 0

    split(work, threads, threads)
    assert not barrier.broken
    assert sorted(met) == [*range(threads)] and len(set(met.values())) == threads
    return set(met.values())


def meet_in_tasks(threads):
    barrier, met = threading.Barrier(threads, timeout=20), set()
    with num_threads(threads):
        run_tasks(lambda index: (met.add(threading.get_ident()), barrier.wait()), threads)
    return met


def in_a_new_process(function):
    """Run a function of this module where the pool has no workers yet."""
    assert run(f"from {__name__} import *; {function.__name__}(); print('passed')") == "passed"


def take_turns():
    workers = meet_in_tasks(3)
    for pause in (0, 0, 0.05) * 3:
        assert meet_in_a_kernel(3) == workers
        time.sleep(pause)
        assert meet_in_tasks(3) == workers
    assert threading.active_count() == 3


def test_tasks_and_kernels_share_the_same_workers():
    in_a_new_process(take_turns)


def test_tasks_load_no_machine_code():
    script = "import sys; from jitcore.cpu import run_tasks; run_tasks(abs, 9); print(*sys.modules)"
    assert "llvmlite" not in run(script, JITCORE_NUM_THREADS=3).split()


def test_workers_fall_asleep_and_wake():
    for _ in range(3):
        meet_in_a_kernel(3)
        deadline, used = time.monotonic() + 60, 1
        while used > 0.001:
            assert time.monotonic() < deadline, "an idle worker keeps running"
            before = time.process_time()
            time.sleep(0.05)
            used = time.process_time() - before


def test_the_caller_waits_for_a_worker_and_gets_its_result():
    barrier, finished = threading.Barrier(2, timeout=20), []

    def work(thread, start, stop):
        barrier.wait()
        time.sleep(0.02 * thread)
        finished.append(thread)
        return 5 * thread

    assert split(work, 2, 2) == 5
    assert sorted(finished) == [0, 1]


def work_while_another_caller_holds_the_worker():
    held, threads, idents = threading.Barrier(3, timeout=20), set(), set()

    def hold(thread, start, stop):
        held.wait()
        held.wait()
        return 0

    with ThreadPoolExecutor(1) as other, num_threads(2):
        holding = other.submit(split, hold, 2, 2)
        held.wait()
        split(lambda thread, start, stop: threads.add(thread) or 0, 100, 2)
        run_tasks(lambda index: idents.add(threading.get_ident()), 100)
        held.wait()
    assert holding.result() == 0 and not held.broken
    assert threads == {0} and idents == {threading.get_ident()}


def test_a_caller_does_not_wait_for_workers_that_another_holds():
    in_a_new_process(work_while_another_caller_holds_the_worker)


def each_index_is_visited_once(threads):
    visits = np.zeros((threads, 50), np.int64)

    def work(thread, start, stop):
        visits[thread, start:stop] += 1
        return 0

    return split(work, 50, threads) == 0 and (visits.sum(axis=0) == 1).all()


def test_many_callers_never_exceed_their_threads():
    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(each_index_is_visited_once, [2, 4, 3] * 50))


def test_a_task_may_call_kernels_and_run_tasks():
    results = []

    def task(index):
        run_tasks(lambda _: results.append(each_index_is_visited_once(3)), 3)

    with num_threads(3):
        run_tasks(task, 20)
    assert results == [True] * 60


def test_an_error_on_another_thread_reaches_the_caller_and_the_pool_lives():
    barrier, caller = threading.Barrier(2, timeout=20), threading.get_ident()

    def task(index):
        barrier.wait()
        if threading.get_ident() != caller:
            raise KeyError(index)

    with num_threads(2), pytest.raises(KeyError):
        run_tasks(task, 2)
    assert len(meet_in_tasks(3)) == 3


def work_without_threads():
    def refuse(self):
        raise RuntimeError("can't start new thread")

    threading.Thread.start = refuse
    tasks, pieces = [], []
    with num_threads(4):
        run_tasks(tasks.append, 3)
    assert split(lambda *piece: pieces.append(piece) or 0, 3, 4) == 0
    assert tasks == [0, 1, 2] and pieces == [(0, 0, 1), (0, 1, 2), (0, 2, 3)]


def test_the_caller_does_everything_when_no_thread_can_start():
    in_a_new_process(work_without_threads)


def test_many_callers_of_the_quantizer_at_once():
    inputs = np.random.default_rng(0).standard_normal((32, 70, 65), np.float32)
    expected = [quantize(x, "uint4", axis=0) for x in inputs]
    with as_if_large(3), ThreadPoolExecutor(8) as callers:
        actual = list(callers.map(lambda x: quantize(x, "uint4", axis=0), inputs))
    for pair in zip(actual, expected, strict=True):
        assert_same_tensor(*pair)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_workers_of_its_own():
    x = np.random.default_rng(0).standard_normal((70, 65), np.float32)

    def child():
        assert meet_in_tasks(3) == meet_in_a_kernel(3)
        assert_same_tensor(quantize(x), expected)

    with as_if_large(3):
        expected = quantize(x)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
    process.join(60)
    assert process.exitcode == 0
