"""Sending a file to the disk while it is still being written."""

import os
from concurrent.futures import Future
from typing import Self

from jitcore.io.background import in_background

_STEP_BYTES = 32 << 20


class Writeback:
    """Syncs in the background, so that the disk and the writer work at the same time.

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
        if self._unsynced >= _STEP_BYTES and is_free:
            self._sync = in_background(getattr(os, "fdatasync", os.fsync), self._descriptor)
            self._unsynced = 0
