"""Threads that run kernels and never return to Python, so that handing them work takes no GIL.

A worker looks at its mailbox for a moment after each batch, since calls tend to come in runs, and
then sleeps on a lock. `handoff` holds the native side. Workers start on demand and after a fork.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from jitcore.cpu.job import words
from jitcore.cpu.native import kernel

# A mailbox holds one of these, or the address of a batch on offer, or that address plus TAKEN.
WATCHING, ASLEEP, TAKEN = 0, 2, 1
LOOKS_BEFORE_SLEEP = 200  # each yields the CPU, which takes about a microsecond


class Worker(ctypes.Structure):
    """A link in the team's list. Padding keeps other mailboxes off its cache line."""

    _fields_ = (
        *words("mailbox", "next", "lock", "acquire", "release", "give_way"),
        ("padding", ctypes.c_char * 80),
    )


class Batch(ctypes.Structure):
    """Calls of `kernel` on pieces of a range. Seat n's job is at `jobs + n * stride`."""

    _fields_ = words(
        *("next", "seats", "status"),  # changed atomically
        *("stop", "cut", "least", "kernel", "jobs", "stride", "threads", "workers", "give_way"),
    )


@cache
def _c_functions() -> tuple[int, int, int]:
    """The addresses of what takes a lock, releases it, and yields the CPU. None needs the GIL."""
    if sys.platform == "win32":
        give_way = ctypes.WinDLL("kernel32")["SwitchToThread"]
    else:
        give_way = ctypes.CDLL(None)["sched_yield"]
    acquire, release = (ctypes.pythonapi[f"PyThread_{n}_lock"] for n in ("acquire", "release"))
    return _address(acquire), _address(release), _address(give_way)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _held_lock() -> int:
    """One of CPython's native locks, which any thread may release. 0 if none can be made."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    if lock:
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_c_functions()[0])(lock, 1)
    return int(lock or 0)


class _Team:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._lock = threading.Lock()

    def grow(self, size: int) -> None:
        serve = kernel("handoff.serve").call
        # Starting fails at a process limit and at shutdown; the caller then does the work.
        with self._lock, suppress(RuntimeError):
            while len(self.workers) < size and (lock := _held_lock()):
                worker = Worker(WATCHING, 0, lock, *_c_functions())
                name, arguments = f"jitcore-team-{len(self.workers)}", (ctypes.byref(worker), 0, 0)
                threading.Thread(target=serve, args=arguments, name=name, daemon=True).start()
                self.workers.append(worker)
                if len(self.workers) > 1:
                    self.workers[-2].next = ctypes.addressof(worker)


_team = _Team()


def _forget_workers() -> None:
    global _team
    _team = _Team()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def run(address: int, jobs: int, stride: int, threads: int, span: range, least: int) -> bool:
    """Call the kernel at `address` on pieces of `span`. Return whether each gave status 0.

    Pieces start on steps of `span`, and all but the last hold at least `least`. No two threads
    share a seat, 0 <= seat < threads. The caller works too and never waits for a thread that has
    not begun, so that callers on many threads cannot starve each other.
    """
    workers = _team.workers
    if len(workers) < threads - 1:
        _team.grow(threads - 1)
    first = ctypes.addressof(workers[0]) if workers else 0
    pieces = span.stop, span.step, least
    batch = Batch(
        span.start, 0, 0, *pieces, address, jobs, stride, threads, first, _c_functions()[2]
    )
    return kernel("handoff.lead").call(ctypes.byref(batch), 0, 0) == 0
