"""Timing calls in turns, so that the machine's drift falls on all of them alike."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Call = Callable[[], object]

ROUNDS = 7
TURN_SECONDS = 0.04
BATCH_SECONDS = 0.001  # far above the clock's cost, and below a scheduler's time slice
QUIET_SECONDS = 0.02  # other threads' CPU time is booked at ticks, up to 10 ms apart
SETTLE_LIMIT_SECONDS = 1.0


@dataclass(frozen=True)
class Timing:
    """The median seconds of a call, and the rounds' interquartile range as a share of it."""

    seconds: float
    spread: float


def settle() -> None:
    """Wait until no thread of this process burns CPU.

    onnxruntime, OpenMP and BLAS workers spin for a while after a call. Forbidding that would slow
    their owners, and ignoring it would slow whoever runs next, so it is waited out.
    """
    deadline = time.perf_counter() + SETTLE_LIMIT_SECONDS
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - before < QUIET_SECONDS / 10:
            return


def interleave(calls: Sequence[Call], rounds: int = ROUNDS) -> list[Timing]:
    """Time each call in `rounds` turns. The calls must have run once, to compile and allocate."""
    idle = min(timeit.repeat(lambda: None, number=10_000, repeat=5)) / 10_000
    turns: list[list[float]] = [[] for _ in calls]
    for first in range(rounds):
        for step in range(len(calls)):
            index = (first + step) % len(calls)
            settle()
            # The loop and the call through a lambda are no part of the work.
            turns[index].append(max(_turn(calls[index]) - idle, 1e-9))
    return [_summarize(seconds) for seconds in turns]


def _turn(call: Call) -> float:
    timer = timeit.Timer(call)
    first = timer.timeit(1)
    if first > 2 * TURN_SECONDS:  # so long that waking threads and filling caches do not show
        return first
    batch, elapsed = 1, timer.timeit(1)
    while elapsed < BATCH_SECONDS / 2:
        batch = math.ceil(batch * min(10, BATCH_SECONDS / max(elapsed, 1e-9)))
        elapsed = timer.timeit(batch)
    samples = [elapsed]
    while sum(samples) < TURN_SECONDS:
        samples.append(timer.timeit(batch))
    return statistics.median(samples) / batch


def _summarize(seconds: Sequence[float]) -> Timing:
    if len(seconds) == 1:
        return Timing(seconds[0], 0.0)
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return Timing(median, (high - low) / median)
