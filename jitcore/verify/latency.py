"""Timing two models against each other."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitcore.findings.verification import Inputs
from jitcore.graph.dataflow import DataFlow
from jitcore.graph.footprint import memory_shortage
from jitcore.runtime import NotEnoughMemory, RunError, Runtime, Session
from jitcore.samples import Feed, Input, Samples, Shapes, feed_text, model_inputs
from jitcore.support.text import plain
from jitcore.verify.cases import is_divisible
from jitcore.verify.input_search import InputSearch
from jitcore.verify.runnable import Runnable
from jitcore.verify.unverifiable import Unverifiable

_WARM_UP_RUNS, _WARM_UP_SECONDS = 3, 1.0
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 3.0

_Run = tuple[Session, Feed]


@dataclass(frozen=True)
class Latency:
    """Median times of one run, before and after, and what they were measured on."""

    before_ms: float
    after_ms: float
    speedup: float
    description: str

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self))


def measure_latency(
    runtime: Runtime,
    original: Runnable,
    result: Runnable,
    *,
    samples: Samples | None,
    input_shapes: Shapes | None = None,
) -> Latency:
    """Time both models on one sample, in turns, so that drift hits both alike.

    Both are in memory at once. Raises RunError if either cannot be run.
    """
    if shortage := memory_shortage(original.model, result.model):
        raise NotEnoughMemory(f"not enough memory to hold both: {shortage}")
    inputs = model_inputs(original.model, input_shapes)
    samples = samples and samples.with_shapes(original.model, input_shapes)
    with original.session(runtime) as before:
        try:
            feed = timing_feed(before, original.flow, inputs, samples)
        except Unverifiable as error:
            raise RunError(f"{error.reason}; {error.remedy}") from error
        with result.session(runtime) as after:
            return time_in_turns(runtime, (before, feed), (after, feed))


def timing_feed(
    session: Session,
    flow: DataFlow,
    inputs: list[Input],
    samples: Samples | None,
    subject: str = "the original",
) -> Feed:
    """Return one of the samples, or else a generated one. Raises Unverifiable or TimedOut."""
    if samples is None:
        return InputSearch(session, flow, inputs, subject).typical_feed()
    return samples.first if is_divisible(session, samples) else samples.whole[0]


def time_in_turns(runtime: Runtime, *runs: _Run) -> Latency:
    """Time two sessions, each on its own feed. Raises RunError."""
    _take_turns(runs, 1, _WARM_UP_RUNS, _WARM_UP_SECONDS)
    turns = _take_turns(runs, _FEWEST_RUNS, _MOST_RUNS, _SECONDS)
    before_ms, after_ms = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    shapes = " and on ".join(dict.fromkeys(feed_text(feed) for _, feed in runs))
    description = Inputs.TIMED(runs=len(turns), device=runtime.device, shapes=shapes)
    return Latency(before_ms, after_ms, before_ms / after_ms, description)


def _take_turns(runs: Sequence[_Run], fewest: int, most: int, seconds: float) -> list[list[float]]:
    turns: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < fewest or (len(turns) < most and time.perf_counter() <= deadline):
        # Strict alternation: each run finds the caches as the other model left them.
        for session, feed in runs:
            session.run(feed)
        turns.append([session.seconds for session, _ in runs])
    return turns
