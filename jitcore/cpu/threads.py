"""The thread pool. Its workers start on demand, and anew after a fork.

A worker takes requests from a queue. One kind is to help with Python tasks. The other is to serve
a mailbox in native code, where pieces of kernels reach it without the GIL; it stays there until
Python tasks need it back. So a process that runs no kernel loads no machine code.

A caller always works too, and never waits for a worker that has not begun. So callers on many
threads cannot starve each other, and a task may itself call a kernel or `run_tasks`.
"""

import os
import struct
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from jitcore.cpu import handoff
from jitcore.cpu.handoff import Mailbox
from jitcore.cpu.native import MachineCode
from jitcore.errors import InvalidValue
from jitcore.support import cgroups
from jitcore.support.arrays import check_integer

_BOUNDS = struct.Struct("qq")  # `start` and `stop`, with which a frame begins
_count: int | None = None


def set_num_threads(n: int) -> None:
    """Set how many threads a kernel may use, the caller's included. Results do not depend on it.

    The default is `JITCORE_NUM_THREADS`, or else the CPUs that affinity and quotas allow.
    """
    global _count
    if (count := check_integer(n, "the number of threads")) < 1:
        raise InvalidValue(f"the number of threads must be at least 1, got {n}")
    _count = count


def get_num_threads() -> int:
    """How many threads a kernel may use."""
    global _count
    if _count is None:
        _count = default_num_threads()
    return _count


def default_num_threads() -> int:
    if text := os.environ.get("JITCORE_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise InvalidValue(
                f"JITCORE_NUM_THREADS is {text!r}; set it to a positive integer, or unset it"
            )
        return int(text)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cgroups.cpu_limits()])


class _ThreadPool:
    """There are as many mailboxes as workers, but any worker may serve any of them."""

    def __init__(self) -> None:
        self._mailboxes: tuple[Mailbox, ...] = ()
        self._served: set[int] = set()  # the mailboxes that a worker serves, or has been asked to
        self._requests: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()

    def mailboxes(self, wanted: int) -> tuple[Mailbox, ...]:
        """All mailboxes, after asking for the first `wanted` to be served."""
        if not self._served.issuperset(range(wanted)):
            handoff.serve.load()
            with self._lock:
                for index in set(range(self._grow(wanted))) - self._served:
                    request = partial(self._serve, index)
                    self._mailboxes[index].state = handoff.WATCHING
                    self._served |= {index}  # not a call, after which Ctrl-C could lose the request
                    self._requests.put(request)
        return self._mailboxes

    def submit(self, requests: list[Callable[[], None]]) -> None:
        """Have each request run on a worker of its own, as far as workers are free."""
        with self._lock:
            workers = self._grow(len(requests))
            for request in requests[:workers]:
                self._requests.put(request)
            serving = self._served.intersection(range(workers))
        for index in serving:
            handoff.dismiss(self._mailboxes[index])

    def _grow(self, wanted: int) -> int:
        """Start workers until there are `wanted`, and return how many of those exist."""
        # Starting fails at a process limit and at shutdown; the caller then does the work.
        with suppress(RuntimeError):
            while len(self._mailboxes) < wanted:
                mailbox, name = handoff.new_mailbox(), f"jitcore-{len(self._mailboxes)}"
                threading.Thread(target=self._work, name=name, daemon=True).start()
                self._mailboxes += (mailbox,)
        return min(wanted, len(self._mailboxes))

    def _work(self) -> None:
        while True:
            self._requests.get()()

    def _serve(self, index: int) -> None:
        handoff.serve(self._mailboxes[index])
        with self._lock:
            self._served.remove(index)


_pool = _ThreadPool()


def _forget_workers() -> None:
    global _pool
    _pool = _ThreadPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def run_pieces(
    code: MachineCode, frames: list[bytes], start: int, stop: int, step: int, least: int
) -> int:
    """Run a kernel on pieces of a range, on a thread for each frame. See `CpuKernel.split`."""
    if (threads := len(frames)) == 1:
        return code.call(_BOUNDS.pack(start, stop) + frames[0][_BOUNDS.size :])
    words = array("q", b"".join(frames))
    calls = code.frame_entry, words.buffer_info()[0], len(frames[0]), threads
    mailboxes = _pool.mailboxes(threads - 1)  # named, so that it outlives the frame
    return handoff.lead.load().call(handoff.lead.frame(start, stop, step, least, *calls, mailboxes))


class _Tasks:
    """Calls of a Python function, taken one at a time by whichever thread is free."""

    def __init__(self, task: Callable[[int], None], count: int) -> None:
        self.task: Callable[[int], None] | None = task
        self.error: BaseException | None = None
        self._waiting = iter(range(count))
        self._lock = threading.Lock()

    def drain(self) -> None:
        while (task := self.task) is not None:
            with self._lock:
                index = next(self._waiting, None)
            if index is None:
                return
            task(index)

    def assist(self, working: threading.Lock) -> None:
        with working:
            try:
                self.drain()
            except BaseException as error:
                self.error = error


def run_tasks(task: Callable[[int], None], count: int) -> None:
    """Call `task(index)` for each index in `range(count)`, on the pool's threads.

    This is for Python code that mostly runs without the GIL, such as reading a file.
    """
    tasks = _Tasks(task, count)
    workers = [threading.Lock() for _ in range(min(get_num_threads(), count) - 1)]
    try:
        _pool.submit([partial(tasks.assist, working) for working in workers])
        tasks.drain()
    finally:
        tasks.task = None  # stops the others after an interrupt, and lets go of the buffers
        for working in workers:
            with working:
                pass
    if tasks.error is not None:
        raise tasks.error
