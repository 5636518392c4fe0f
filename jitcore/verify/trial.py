"""One feed and the original's answer to it."""

import time
from dataclasses import dataclass
from typing import Any

from jitcore.errors import VerificationError
from jitcore.runtime import Session
from jitcore.verify.interface import Feed, feed_text
from jitcore.verify.outputs import Flat, flatten

# A coin shows the same side a few times running, so cheap models are asked many times.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEAT_SECONDS = 1, 200, 0.05
# With this many elements changing between runs, two equal runs are not chance.
_CLEARLY_RANDOM = 16


class Unverifiable(Exception):
    """The original cannot be run, so there is nothing to compare with."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


class ResultStuck(VerificationError):
    """The result hung, or was killed for its memory. Trying it again would cost as much."""


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    feed: Feed
    expected: dict[str, Flat]
    random: frozenset[str]  # the outputs that changed between runs
    clearly_random: frozenset[str]
    samples: int | None = None  # in the feed, where that is known
    seconds: float = 0  # that the original took

    @property
    def label(self) -> str:
        return f"{self.name} ({feed_text(self.feed)})"

    @property
    def nbytes(self) -> int:
        return sum(output.values.nbytes for output in self.expected.values())


def answer(session: Session, feed: Feed) -> dict[str, Flat]:
    outputs: dict[str, Any] = session.run(feed)
    return {name: flatten(value) for name, value in outputs.items()}


def run_trial(session: Session, name: str, feed: Feed, may_be_random: frozenset[str]) -> Trial:
    """Run the original, repeatedly if need be: inputs can silence a random operator."""
    expected, seconds = answer(session, feed), session.seconds
    changes: dict[str, int] = {}
    deadline = time.perf_counter() + _REPEAT_SECONDS
    for repeat in range(_MOST_REPEATS):
        undecided = may_be_random - changes.keys()
        if not undecided or (repeat >= _FEWEST_REPEATS and time.perf_counter() > deadline):
            break
        again = answer(session, feed)
        for output in undecided:
            if changed := expected[output].count_changes(again[output]):
                changes[output] = changed
    clear = frozenset(output for output, count in changes.items() if count >= _CLEARLY_RANDOM)
    return Trial(name, feed, expected, frozenset(changes), clear, seconds=seconds)
