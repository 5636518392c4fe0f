"""Racing contenders on one piece of work.

A suite is a module with a `rows()` function, listed in `bench.__main__.SUITES`:

    def rows() -> Iterator[Row]:
        for label, shape in {"4 MB": (1024, 1024), "256 MB": (16384, 4096)}.items():
            yield Row(f"int8, given scale, {label}", partial(given_scale, shape))

    def given_scale(shape: tuple[int, int]) -> Result:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)

        def ours() -> Call:  # prepares, untimed, and returns the call to time
            return lambda: jitcore.quantize(x, scale=0.05)

        def with_torch() -> Call:
            import torch  # in here, so that the suite loads without it

            tensor = torch.from_numpy(x)
            return lambda: torch.quantize_per_tensor(tensor, 0.05, 0, torch.qint8)

        contenders = [
            Contender("jitcore", ours, result=lambda q: q.codes()),
            Contender("torch", with_torch, needs="torch", result=lambda q: q.int_repr().numpy()),
            read_once(x),
        ]
        goals = [faster("torch", 25), within(READ_ONCE, 1.4)]
        return race(contenders, nbytes=x.nbytes, goals=goals)

The first contender is the one that the others are compared with, in results and in time. Goals are
about the contender named "jitcore" unless given `subject=`. Leave peers their default threading,
spinning included: `race` lets the process fall quiet before each turn and warms each contender up
within its turn. A row that is not a race builds its own `Result`, as bench/models.py does.
"""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.machine import cores, fastest_read
from bench.results import Entry, Goal, Result, Row, faster, within
from bench.timing import ROUNDS, Call, interleave

__all__ = [
    "READ_ONCE",
    "Call",
    "Contender",
    "Goal",
    "Result",
    "Row",
    "Skip",
    "close",
    "cores",
    "equal",
    "faster",
    "race",
    "read_once",
    "require",
    "within",
]

READ_ONCE = "reading the input once"
Agreement = Callable[[Any, Any], bool]  # takes the first contender's result, then another's


class Skip(Exception):
    """Raised with the reason when a contender, or a whole row, cannot run on this machine."""


def require(*modules: str) -> None:
    """Raise Skip unless the top-level modules are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Skip(f"{module} is not installed")


def equal(expected: Any, actual: Any) -> bool:
    """The same shape and values."""
    return bool(np.array_equal(expected, actual))


def close(*, atol: float = 0.0, rtol: float = 0.0) -> Agreement:
    """The same shape, and values within a tolerance: for a peer that rounds in another way."""

    def agree(expected: Any, actual: Any) -> bool:
        same_shape = np.shape(expected) == np.shape(actual)
        return same_shape and bool(np.allclose(actual, expected, rtol=rtol, atol=atol))

    return agree


@dataclass(frozen=True)
class Contender:
    """One way to do a row's work.

    prepare: does the set-up and returns the call to time; may raise Skip.
    needs: the module that must be installed.
    result: turns what the call returns into what is compared, untimed.
    agree: how to compare it with the first contender's; None for a yardstick that does other work.
    """

    name: str
    prepare: Callable[[], Call]
    needs: str | None = None
    result: Callable[[Any], Any] = np.asarray
    agree: Agreement | None = equal


def read_once(array: NDArray[Any]) -> Contender:
    """The limit for any work on `array`: reading it, on all cores where that is faster."""
    return Contender(READ_ONCE, lambda: fastest_read(array), agree=None)


def race(
    contenders: Sequence[Contender],
    *,
    nbytes: int | None = None,
    goals: Sequence[Goal] = (),
    rounds: int = ROUNDS,
) -> Result:
    """Check that the contenders agree, then time them in turns. GB/s counts `nbytes` a call."""
    entries = [Entry(contender.name) for contender in contenders]
    ready: list[tuple[Contender, Entry, Call]] = []
    for contender, entry in zip(contenders, entries, strict=True):
        try:
            if contender.needs:
                require(contender.needs)
            ready.append((contender, entry, contender.prepare()))
        except Skip as reason:
            entry.skipped = str(reason)
    _compare(ready)
    timings = interleave([call for _, _, call in ready], rounds)
    for (_, entry, _), timing in zip(ready, timings, strict=True):
        entry.figures = {"seconds": timing.seconds, "spread": timing.spread}
        if nbytes is not None:
            entry.figures["gb_per_s"] = nbytes / timing.seconds / 1e9
        entry.figures["time_ratio"] = timing.seconds / timings[0].seconds
    return Result(entries, [goal.judge(entries) for goal in goals])


def _compare(ready: Sequence[tuple[Contender, Entry, Call]]) -> None:
    expected = None
    for contender, entry, call in ready:
        output = call()
        if contender.agree is None:
            continue
        if expected is None:
            # A copy, or contenders that share an output buffer could never disagree.
            expected = copy.deepcopy(contender.result(output))
        else:
            entry.agrees = contender.agree(expected, contender.result(output))
