"""One read or write on a thread of its own, so that the disk works while the caller computes."""

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

MIN_BYTES = 1 << 20
"""A smaller read or write is over before a thread has started."""

_SYNC_BYTES = 32 << 20
_T = TypeVar("_T")


def in_background(work: Callable[..., _T], *arguments: object) -> Future[_T] | None:
    """Start the work. None says that no thread can start, and that the work will never run."""
    executor = ThreadPoolExecutor(1, "jitcore-io")
    try:
        # The context carries NumPy's allocator.
        return executor.submit(contextvars.copy_context().run, work, *arguments)
    except RuntimeError:
        return None
    finally:
        executor.shutdown(wait=False)


class Writeback:
    """Syncs a file to the disk while it is still being written.

    The system reports a failed write to one sync only, so each sync's error is raised here.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsynced = 0
        self._sync: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._sync is not None and (error := self._sync.exception()) and kind is None:
            raise error

    def add(self, written: int) -> None:
        self._unsynced += written
        # A sync that failed stays, for __exit__ to raise.
        is_free = self._sync is None or (self._sync.done() and not self._sync.exception())
        if self._unsynced >= _SYNC_BYTES and is_free:
            self._sync = in_background(getattr(os, "fdatasync", os.fsync), self._descriptor)
            self._unsynced = 0
