"""A pool of threads for kernels that release the GIL. It starts on demand and after a fork."""

import math
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from jitcore.errors import InvalidType, InvalidValue

_count: int | None = None


def set_num_threads(n: int) -> None:
    """Set how many threads a kernel may use, the caller's included. Results do not depend on it.

    The default is `JITCORE_NUM_THREADS`, or else the CPUs that affinity and quotas allow.
    """
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise InvalidType(f"the number of threads must be an integer, got {n!r}")
    if n < 1:
        raise InvalidValue(f"the number of threads must be at least 1, got {n}")
    _count = operator.index(n)


def get_num_threads() -> int:
    """How many threads a kernel may use."""
    global _count
    if _count is None:
        _count = _default_count()
    return _count


def _default_count() -> int:
    if text := os.environ.get("JITCORE_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise InvalidValue(
                f"JITCORE_NUM_THREADS is {text!r}; set it to a positive integer, or unset it"
            )
        return int(text)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def cpu_quotas(root: Path, membership: Path) -> Iterator[int]:
    """The CPU limits, rounded up, of this process's control groups and of their ancestors."""
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text(errors="replace").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        version_2 = [root / group / "cpu.max"]
        version_1 = [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # no limit is spelled "max" or -1
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


class _Batch:
    """Pieces of work, taken one at a time by whichever thread is free."""

    def __init__(self, work: Callable[[int, int], None], pieces: int) -> None:
        self.work: Callable[[int, int], None] | None = work
        self.error: BaseException | None = None
        self._waiting = iter(range(pieces))
        self._lock = threading.Lock()

    def drain(self, seat: int) -> None:
        while (work := self.work) is not None:
            with self._lock:
                piece = next(self._waiting, None)
            if piece is None:
                return
            work(seat, piece)

    def assist(self, seat: int, busy: threading.Lock) -> None:
        with busy:
            try:
                self.drain(seat)
            except BaseException as error:
                self.error = error


class _Pool:
    def __init__(self) -> None:
        self.requests: SimpleQueue[tuple[_Batch, int, threading.Lock]] = SimpleQueue()
        self._size = 0
        self._lock = threading.Lock()

    def grow(self, size: int) -> int:
        """Start up to `size` threads, and return how many of them exist."""
        # Starting fails at a process limit and at shutdown; the caller then does the work.
        with self._lock, suppress(RuntimeError):
            while self._size < size:
                name = f"jitcore-{self._size}"
                threading.Thread(target=self._serve, name=name, daemon=True).start()
                self._size += 1
        return min(size, self._size)

    def _serve(self) -> None:
        while True:
            _Batch.assist(*self.requests.get())


_pool = _Pool()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def run_parallel(work: Callable[[int, int], None], pieces: int, threads: int) -> None:
    """Call `work(seat, piece)` for every piece. No two threads share a seat, 0 <= seat < threads.

    The caller works too and never waits for a thread that has not begun, so that callers on many
    threads cannot starve each other.
    """
    batch = _Batch(work, pieces)
    seats = [threading.Lock() for _ in range(_pool.grow(min(threads, pieces) - 1))]
    try:
        for seat, busy in enumerate(seats, 1):
            _pool.requests.put((batch, seat, busy))
        batch.drain(0)
    finally:
        batch.work = None  # stops the others after an interrupt, and lets go of the buffers
        for busy in seats:
            with busy:
                pass
    if batch.error is not None:
        raise batch.error
