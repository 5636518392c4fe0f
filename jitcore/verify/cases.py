"""A test case: one feed, and the outputs that the original gives for it."""

import time
from dataclasses import dataclass

from jitcore.graph.dataflow import DataFlow
from jitcore.runtime import RunError, Session, TimedOut
from jitcore.samples import Feed, Samples, feed_text
from jitcore.verify.outputs import Outputs, as_outputs

# A random bool repeats itself by chance, so a model that runs quickly is run many times.
_MOST_REPEATS, _REPEAT_SECONDS = 200, 0.05
# With this many elements changing between runs, two equal runs are not chance.
_CLEARLY_RANDOM = 16


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    feed: Feed
    expected: Outputs
    random: frozenset[str]  # the outputs that changed between runs
    clearly_random: frozenset[str]  # those of them that changed in many elements
    seconds: float  # that the original took
    samples: int | None = None  # in the feed, where that is known

    @property
    def comparable(self) -> Outputs:
        return {name: want for name, want in self.expected.items() if name not in self.random}

    @property
    def label(self) -> str:
        return f"{self.name} ({feed_text(self.feed)})"

    @property
    def nbytes(self) -> int:
        return sum(output.values.nbytes for output in self.expected.values())


def run_case(session: Session, name: str, feed: Feed, flow: DataFlow) -> Case:
    """Outputs behind a random operator are run again, since inputs can switch its noise off."""
    expected, seconds = as_outputs(session.run(feed)), session.seconds
    changes: dict[str, int] = {}
    deadline = time.perf_counter() + _REPEAT_SECONDS
    for repeat in range(_MOST_REPEATS):
        undecided = flow.random_outputs - changes.keys()
        if not undecided or (repeat and time.perf_counter() > deadline):
            break
        again = as_outputs(session.run(feed))
        for output in undecided:
            if changed := expected[output].count_changes(again[output]):
                changes[output] = changed
    clear = frozenset(output for output, count in changes.items() if count >= _CLEARLY_RANDOM)
    return Case(name, feed, expected, frozenset(changes), clear, seconds)


def is_divisible(session: Session, samples: Samples) -> bool:
    """Tell whether the model takes a single sample: what looks like a batch axis may not be one."""
    try:
        session.run(samples.first)
    except TimedOut:
        raise
    except RunError:
        return False
    return True
