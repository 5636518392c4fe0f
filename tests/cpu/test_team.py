"""The native hand-off, with kernels that are Python callbacks."""

import ctypes
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitcore.cpu import team

KERNEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


def run(work, span, threads, least=1):
    """Call `work(seat, start, stop)`; what it returns is the status."""
    callback = KERNEL(work)
    return team.run(ctypes.cast(callback, ctypes.c_void_p).value, 0, 1, threads, span, least)


def meet(threads):
    """Succeeds only if that many threads work at once, each on a seat of its own."""
    barrier, seats = threading.Barrier(threads, timeout=20), {}

    def work(seat, start, stop):
        seats[seat] = threading.get_ident()
        barrier.wait()
        return 0

    run(work, range(threads), threads)
    assert not barrier.broken
    assert sorted(seats) == [*range(threads)] and len(set(seats.values())) == threads


@pytest.mark.parametrize("span", [range(1), range(1000), range(64, 999, 64), range(6, 100, 3)])
@pytest.mark.parametrize("threads", [2, 5])
def test_pieces_cover_the_span_once_and_start_on_its_steps(span, threads):
    pieces = []
    assert run(lambda seat, *piece: pieces.append(piece) or 0, span, threads, least=7)
    pieces.sort()
    assert [i for piece in pieces for i in range(*piece)] == [*range(span.start, span.stop)]
    assert all(start in span for start, _ in pieces)
    assert all(stop - start >= 7 for start, stop in pieces[:-1])


def test_workers_fall_asleep_and_wake():
    for _ in range(3):
        meet(3)
        deadline = time.monotonic() + 60
        while any(worker.mailbox != team.ASLEEP for worker in team._team.workers):
            assert time.monotonic() < deadline, "an idle worker keeps running"
            time.sleep(0.002)


def test_the_caller_waits_for_a_worker_and_gets_its_status():
    barrier, finished = threading.Barrier(2, timeout=20), []

    def work(seat, start, stop):
        barrier.wait()
        time.sleep(0.02 * seat)
        finished.append(seat)
        return seat

    assert not run(work, range(2), 2)
    assert sorted(finished) == [0, 1]


def test_a_caller_does_not_wait_for_workers_that_another_holds(monkeypatch):
    monkeypatch.setattr(team, "_team", team._Team())
    held, seats = threading.Barrier(3, timeout=20), set()

    def hold(seat, start, stop):
        held.wait()
        held.wait()
        return 0

    with ThreadPoolExecutor(1) as other:
        holding = other.submit(run, hold, range(2), 2)
        held.wait()
        run(lambda seat, start, stop: seats.add(seat) or 0, range(100), 2)
        held.wait()
    assert holding.result() and seats == {0} and not held.broken


def test_many_callers_never_exceed_their_seats():
    def call(threads):
        visits = np.zeros((threads, 50), np.int64)

        def work(seat, start, stop):
            visits[seat, start:stop] += 1
            return 0

        return run(work, range(50), threads) and (visits.sum(axis=0) == 1).all()

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, [2, 4, 3] * 50))


def test_the_caller_does_everything_when_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(team, "_team", team._Team())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    assert run(lambda *piece: done.append(piece) or 0, range(3), 4)
    assert done == [(0, 0, 1), (0, 1, 2), (0, 2, 3)]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_workers_of_its_own():
    meet(3)
    process = multiprocessing.get_context("fork").Process(target=meet, args=(3,), daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
