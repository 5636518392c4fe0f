"""Sending a file to the disk while it is still being written."""

import os
import threading
from contextlib import suppress
from typing import Self

_STEP_BYTES = 32 << 20


class Writeback:
    """Syncs on a thread of its own, so that the disk and the writer work at the same time.

    The system reports a failed write to one sync only, so leaving raises what the thread met.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsynced = 0
        self._thread: threading.Thread | None = None
        self._error: OSError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._thread is not None:
            self._thread.join()
        if self._error is not None and kind is None:
            raise self._error

    def add(self, written: int) -> None:
        self._unsynced += written
        if self._unsynced < _STEP_BYTES or (self._thread and self._thread.is_alive()):
            return
        thread = threading.Thread(target=self._sync, name="jitcore-writeback", daemon=True)
        with suppress(RuntimeError):  # at a process limit, the final sync does it all
            thread.start()
            self._thread, self._unsynced = thread, 0

    def _sync(self) -> None:
        try:
            getattr(os, "fdatasync", os.fsync)(self._descriptor)
        except OSError as error:
            self._error = error
