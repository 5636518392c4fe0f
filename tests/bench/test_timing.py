"""On a clock that the test moves, so that no result depends on the machine's speed."""

import functools
import itertools
import timeit
from types import SimpleNamespace

import pytest

from bench import timing


class Clock:
    def __init__(self):
        self.now = 0.0
        self.log = []

    def read(self):
        self.now += 2e-7  # reading a clock is not free
        return self.now

    def work(self, name, seconds):
        def call():
            self.now += seconds() if callable(seconds) else seconds
            self.log.append(name)

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    fake = SimpleNamespace(
        Timer=functools.partial(timeit.Timer, timer=clock.read),
        repeat=functools.partial(timeit.repeat, timer=clock.read),
    )
    monkeypatch.setattr(timing, "timeit", fake)
    monkeypatch.setattr(timing, "settle", lambda: clock.log.append("quiet"))
    return clock


@pytest.mark.parametrize("seconds", [3e-7, 2e-4, 0.01, 0.5])
def test_calls_of_any_length_are_timed_without_the_clocks_cost(clock, seconds):
    [measured] = timing.interleave([clock.work("a", seconds)], rounds=1)
    assert measured.seconds == pytest.approx(seconds, rel=2e-3)


def test_turns_rotate_and_each_starts_in_quiet(clock):
    timing.interleave([clock.work(name, 0.01) for name in "abc"], rounds=3)
    turns = [name for name, _ in itertools.groupby(clock.log)]
    assert turns[::2] == ["quiet"] * 9
    assert "".join(turns[1::2]) == "abcbcacab"


def test_waking_a_pool_is_not_charged(clock):
    call = clock.work("a", lambda: 0.05 if clock.log[-1] == "quiet" else 0.03)
    assert timing.interleave([call])[0].seconds == pytest.approx(0.03, rel=1e-3)


def test_median_and_spread_ignore_an_outlier(clock):
    times = iter([2.0, 50.0, 1.0, 4.0, 3.0])
    [measured] = timing.interleave([clock.work("a", times.__next__)], rounds=5)
    assert (measured.seconds, measured.spread) == pytest.approx((3, 2 / 3), rel=1e-3)


@pytest.mark.parametrize(("spin", "wait"), [(0, 0.02), (0.1, 0.12), (99, 1.0)])
def test_settling_waits_for_spinning_threads_but_not_for_ever(monkeypatch, spin, wait):
    slept = []
    fake = SimpleNamespace(
        sleep=slept.append,
        perf_counter=lambda: sum(slept),
        process_time=lambda: min(sum(slept), spin),
    )
    monkeypatch.setattr(timing, "time", fake)
    timing.settle()
    assert sum(slept) == pytest.approx(wait, abs=0.001)
