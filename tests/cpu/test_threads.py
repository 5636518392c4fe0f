import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitcore.cpu import get_num_threads, set_num_threads, threads
from jitcore.errors import InvalidType, InvalidValue
from jitcore.quant import quantize
from tests.quant.cases import as_if_large, assert_same_tensor


@pytest.fixture(autouse=True)
def unset_count(monkeypatch):
    monkeypatch.setattr(threads, "_count", None)


def test_the_call_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("JITCORE_NUM_THREADS", "7")
    assert get_num_threads() == 7
    set_num_threads(np.int64(3))
    assert get_num_threads() == 3


@pytest.mark.parametrize("text", ["0", "-1", "many", "1.5"])
def test_an_unfit_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("JITCORE_NUM_THREADS", text)
    with pytest.raises(InvalidValue, match=f"JITCORE_NUM_THREADS is '{text}'"):
        get_num_threads()


@pytest.mark.parametrize(
    ("n", "error"), [(0, InvalidValue), (2.0, InvalidType), (True, InvalidType)]
)
def test_an_unfit_count(n, error):
    with pytest.raises(error, match=f"got {n}"):
        set_num_threads(n)


@pytest.mark.parametrize(("quotas", "expected"), [([], 4), ([3, 9], 3)])
def test_the_default_is_the_least_of_affinity_and_quotas(monkeypatch, quotas, expected):
    monkeypatch.delenv("JITCORE_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 2, 4, 6}, raising=False)
    monkeypatch.setattr(threads, "cpu_quotas", lambda *_: quotas)
    assert get_num_threads() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"cpu.max": "150000 100000\n"}, [2]),
        ({"own": "0::/a/b\n", "a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (
            {
                "own": "4:cpu,cpuacct:/a\n",
                "cpu/a/cpu.cfs_quota_us": "300000\n",
                "cpu/a/cpu.cfs_period_us": "100000\n",
            },
            [3],
        ),
    ],
)
def test_container_quotas(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(threads.cpu_quotas(tmp_path, tmp_path / "own")) == expected


def meet_on_three_threads():
    barrier = threading.Barrier(3, timeout=20)
    seats = set()
    threads.run_parallel(lambda seat, piece: (seats.add(seat), barrier.wait()), 3, 3)
    assert seats == {0, 1, 2}


def test_an_error_on_another_thread_reaches_the_caller_and_the_pool_lives():
    barrier = threading.Barrier(2, timeout=20)

    def work(seat, piece):
        barrier.wait()
        if seat:
            raise KeyError(seat)

    with pytest.raises(KeyError):
        threads.run_parallel(work, 2, 2)
    meet_on_three_threads()


def test_the_caller_does_everything_when_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    threads.run_parallel(lambda *seat_and_piece: done.append(seat_and_piece), 3, 4)
    assert done == [(0, 0), (0, 1), (0, 2)]


def test_many_callers_at_once():
    inputs = np.random.default_rng(0).standard_normal((32, 70, 65), np.float32)
    expected = [quantize(x, "uint4", axis=0) for x in inputs]
    with as_if_large(3), ThreadPoolExecutor(8) as callers:
        actual = list(callers.map(lambda x: quantize(x, "uint4", axis=0), inputs))
    for pair in zip(actual, expected, strict=True):
        assert_same_tensor(*pair)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    x = np.random.default_rng(0).standard_normal((70, 65), np.float32)

    def child():
        meet_on_three_threads()
        assert_same_tensor(quantize(x), expected)

    with as_if_large(3):
        expected = quantize(x)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
    process.join(60)
    assert process.exitcode == 0
