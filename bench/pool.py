"""The pool beside NumPy's and torch's allocators. Zeros are float32.

What NumPy pays for arrays of a few MB depends on what the process did before: the C library's heap
keeps their pages or hands them back. So those cases run twice: with all contenders in this process,
and with each alone in a new one, like a script that does that work. The goals apply to the latter.
"""

import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from bench.harness import Call, Contender, Goal, Result, Row, Skip, faster, race, require, within
from bench.results import Entry
from bench.timing import Timing, interleave
from jitcore import Pool, fill_zero

Shape: TypeAlias = tuple[int, ...]
Work: TypeAlias = Callable[[Callable[..., Any], Any], Call]  # takes a library's zeros and float32
Field: TypeAlias = Callable[[], list[Contender]]
_Value = TypeVar("_Value")

OURS, INSIDE, NUMPY, TORCH = "jitcore", "NumPy in `with pool`", "NumPy", "torch"
SHAPES: list[Shape] = [
    *((10, 10), (100, 100), (1000, 1000), (50, 50, 10)),
    *((8,), (64,), (512,), (8, 8), (64, 64), (256, 256), (4, 4, 4), (16, 16, 16), (32, 32, 32)),
    (8192, 8192),
]
THIRTY: list[Shape] = [(512, 512)] * 30
BATCHES: dict[str, tuple[list[Shape], int]] = {
    "a hundred 10x10 arrays made, dropped and made again": ([(10, 10)] * 100, 2),
    "a training cycle, twice over": ([(32, 128), (32, 64), (32, 32)] * 10, 2),
    "thirty 1 MB arrays": (THIRTY, 1),
}
SMALL_BYTES = 4096
LOOP_BYTES, LONGEST_LOOP = 1 << 24, 2000  # one `with pool` stands round a loop of small arrays
MIXED_CAP, MIXED_SLOTS, MIXED_COUNT = 64 << 20, 512, 1_000_000


def rows() -> Iterator[Row]:
    for written, how in ((False, "created only"), (True, "created then written")):
        for shape in SHAPES:
            yield Row(f"zeros of {'x'.join(map(str, shape))}, {how}", partial(one, shape, written))
        for name, (shapes, passes) in BATCHES.items():
            batch = partial(_allocators, partial(_batch, shapes, passes, written))
            yield Row(f"{name}, {how}", partial(_together, batch))
    yield Row("an elementwise expression on 9 MB arrays", partial(_together, _expression))
    thirty = partial(_allocators, partial(_batch, THIRTY, 1, True))
    alone: dict[str, tuple[Field, float]] = {
        "thirty 1 MB arrays, created then written": (thirty, 5),
        "an elementwise expression on 9 MB arrays": (_expression, 1.4),
    }
    for name, (field, times) in alone.items():
        yield Row(f"{name}, each in a new process", partial(_apart, field, faster(NUMPY, times)))
    yield Row("the cost of stats()", statistics)
    for label, count in {"4 KB": 1 << 10, "8 MB": 1 << 21, "256 MB": 1 << 26}.items():
        yield Row(f"fill_zero, {label}", partial(zeroing, count))
    yield Row("a million mixed allocations", mixed)


def one(shape: Shape, written: bool) -> Result:
    """One array at a time. It is timed in a loop, and the figures are per array."""
    nbytes = 4 * int(np.prod(shape))
    count = max(1, min(LONGEST_LOOP, LOOP_BYTES // nbytes))
    goals = []
    if not written and shape == (10, 10):
        goals.append(faster(TORCH, 2))
    if not written and nbytes <= SMALL_BYTES:
        goals.append(within(NUMPY, 1.15, subject=INSIDE))

    def work(zeros: Callable[..., Any], dtype: Any) -> Call:
        def create() -> object:
            for _ in repeat(None, count - 1):
                zeros(shape, dtype=dtype)
            return zeros(shape, dtype=dtype)

        def write() -> object:
            for _ in repeat(None, count - 1):
                zeros(shape, dtype=dtype)[...] = 1
            return _written(zeros(shape, dtype=dtype))

        return write if written else create

    result = race(_allocators(work), goals=goals)
    for entry in result.entries:
        if entry.figures:
            entry.figures["seconds"] /= count
    return result


def _written(array: Any) -> Any:
    array[...] = 1
    return array


def _batch(
    shapes: Sequence[Shape], passes: int, written: bool, zeros: Callable[..., Any], dtype: Any
) -> Call:
    def make() -> object:
        if written:
            return [_written(zeros(shape, dtype=dtype)) for shape in shapes][-1]
        return [zeros(shape, dtype=dtype) for shape in shapes][-1]

    def call() -> object:
        for _ in range(passes - 1):
            make()
        return make()

    return call


def _allocators(work: Work) -> list[Contender]:
    def with_torch() -> Call:
        import torch

        return work(torch.zeros, torch.float32)

    return [
        Contender(OURS, lambda: work(Pool().zeros, np.float32)),
        Contender(INSIDE, lambda: partial(_inside, Pool(), work(np.zeros, np.float32))),
        Contender(NUMPY, lambda: work(np.zeros, np.float32)),
        Contender(TORCH, with_torch, TORCH),
    ]


def _inside(pool: Pool, call: Call) -> object:
    with pool:
        return call()


def _expression() -> list[Contender]:
    draw = np.random.default_rng(0)
    a, b = (draw.standard_normal((1500, 1500), np.float32) for _ in range(2))

    def formula(x: Any, y: Any) -> Any:
        return (x * x + y * y) / 2 - x * y

    def with_torch() -> Call:
        import torch

        return partial(formula, torch.from_numpy(a), torch.from_numpy(b))

    return [
        Contender(OURS, lambda: partial(_inside, Pool(), partial(formula, a, b))),
        Contender(NUMPY, lambda: partial(formula, a, b)),
        Contender(TORCH, with_torch, TORCH),
    ]


def _together(field: Field) -> Result:
    return race(field())


def _apart(field: Field, goal: Goal) -> Result:
    """Only times are compared here: the row of the same work in this process compares results."""
    Pool()  # compiling would leave its mark on a child's heap
    entries = []
    for index, contender in enumerate(field()):
        entries.append(entry := Entry(contender.name))
        try:
            require(*filter(None, [contender.needs]))
        except Skip as reason:
            entry.skipped = str(reason)
            continue
        timing = _in_new_process(partial(_time, field, index))
        entry.figures = {"seconds": timing.seconds, "spread": timing.spread}
        entry.figures["time_ratio"] = timing.seconds / entries[0].figures["seconds"]
    return Result(entries, [goal.judge(entries)])


def _time(field: Field, index: int) -> Timing:
    call = field()[index].prepare()
    call()
    return interleave([call])[0]


def _in_new_process(call: Callable[[], _Value]) -> _Value:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call).result()


def statistics() -> Result:
    pool = Pool()
    for shape in SHAPES:
        pool.empty(shape, np.float32)
    return race([Contender(OURS, lambda: pool.stats, agree=None)])


def zeroing(count: int) -> Result:
    def with_numpy() -> Call:
        array = np.ones(count, np.float32)

        def call() -> object:
            array.fill(0)
            return array

        return call

    def with_torch() -> Call:
        import torch

        return partial(torch.Tensor.zero_, torch.ones(count))

    contenders = [
        Contender(OURS, lambda: partial(fill_zero, np.ones(count, np.float32))),
        Contender(NUMPY, with_numpy),
        Contender(TORCH, with_torch, TORCH),
    ]
    return race(contenders, nbytes=4 * count)


def mixed() -> Result:
    """In a process of its own, since memory that other rows freed would hide any growth."""
    if sys.platform != "linux":
        raise Skip("resident memory is read from /proc")
    early, peak, allowed = _in_new_process(_churn)
    figures = {"peak_bytes": peak, "early": early, "allowed": allowed}
    entries = [Entry(OURS, figures)]
    goals = [
        Goal(f"{OURS}: {text}", partial(_peak_over, figure), "at most", bound)
        for text, figure, bound in (
            ("resident growth over peak live bytes plus the cap", "allowed", 1),
            ("peak of the whole run over that of its first fifth", "early", 1.1),
        )
    ]
    return Result(entries, [goal.judge(entries) for goal in goals])


def _peak_over(figure: str, figures: Any) -> float:
    return float(figures[OURS]["peak_bytes"] / figures[OURS][figure])


def _resident() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmRSS"))


def _churn() -> tuple[float, float, float]:
    """Replace random arrays by others of 8 bytes to 4 MB, and write to every page of each."""
    pool, draw = Pool(MIXED_CAP), random.Random(0)
    live = [pool.empty(0, np.uint8)] * MIXED_SLOTS
    start, growth = _resident(), []
    for step in range(MIXED_COUNT):
        size = int(2 ** (3 + 19 * draw.random() ** 2))
        array = (pool.empty if step % 4 else pool.zeros)(size, np.uint8)
        array[::4096] = 1
        live[draw.randrange(MIXED_SLOTS)] = array
        if step % 1000 == 0:
            growth.append(_resident() - start)
    return max(growth[: len(growth) // 5]), max(growth), pool.stats().peak_bytes + MIXED_CAP
