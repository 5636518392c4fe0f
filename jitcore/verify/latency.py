"""Timing two models against each other."""

import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from jitcore.runtime import RunError, Session, TimedOut
from jitcore.verify.flow import Flow
from jitcore.verify.generate import Search
from jitcore.verify.interface import Feed, Shapes, feed_text, model_inputs
from jitcore.verify.samples import Samples
from jitcore.verify.trial import Unverifiable

_WARM_UP_RUNS, _WARM_UP_SECONDS = 3, 1.0
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 3.0


@dataclass(frozen=True)
class Latency:
    """Median times of one run, before and after, and what they were measured on."""

    before_ms: float
    after_ms: float
    speedup: float
    description: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def measure_latency(
    model: ir.Model,
    original: bytes | Path,
    candidate: bytes | Path,
    *,
    samples: Samples | None,
    input_shapes: Shapes | None = None,
) -> Latency:
    """Time both models on one sample, in turns, so that drift hits both alike.

    Both are in memory at once. Raises RunError if either cannot be run.
    """
    before = Session(original)
    if samples is None:
        try:
            feed = Search(before, model_inputs(model, input_shapes), Flow(model)).typical_feed()
        except Unverifiable as error:
            raise RunError(f"{error.reason}; {error.remedy}") from error
    else:
        feed = one_sample(before, samples.with_shapes(model, input_shapes or {}))
    return time_in_turns((before, Session(candidate)), (feed, feed))


def time_in_turns(sessions: tuple[Session, Session], feeds: tuple[Feed, Feed]) -> Latency:
    """Time each session on its own feed. Raises RunError."""
    _take_turns(sessions, feeds, 1, _WARM_UP_RUNS, _WARM_UP_SECONDS)
    times = _take_turns(sessions, feeds, _FEWEST_RUNS, _MOST_RUNS, _SECONDS)
    before_ms, after_ms = (1e3 * statistics.median(seconds) for seconds in times)
    inputs = " and on ".join(dict.fromkeys(map(feed_text, feeds)))
    description = f"median of {len(times[0])} runs in onnxruntime on the CPU, on {inputs}"
    return Latency(before_ms, after_ms, before_ms / after_ms, description)


def one_sample(session: Session, samples: Samples) -> Feed:
    try:
        session.run(samples.first)
    except TimedOut:
        raise
    except RunError:
        return samples.whole[0]  # what looked like a batch axis is not one
    return samples.first


def _take_turns(
    sessions: tuple[Session, Session],
    feeds: tuple[Feed, Feed],
    fewest: int,
    most: int,
    seconds: float,
) -> tuple[list[float], list[float]]:
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + seconds
    for turn in range(most):
        if turn >= fewest and time.perf_counter() > deadline:
            break
        # Strict alternation: each run finds the caches as the other model left them.
        for session, feed, own in zip(sessions, feeds, times, strict=True):
            session.run(feed)
            own.append(session.seconds)
    return times
