"""Exclusive locks between processes. The system releases one however its holder ends."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def lock(descriptor: int, *, wait: bool = False) -> None:
    """Raises BlockingIOError if another holds the lock, or OSError where there are no locks."""
    if sys.platform == "win32":
        raise OSError("no locks")
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Hold a folder's lock, or go on without one where the system has none.

    Without `wait`, entering raises BlockingIOError if another process holds it.
    """
    with ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            lock(descriptor, wait=wait)
            stack.callback(_unlock, descriptor)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield


def _unlock(descriptor: int) -> None:
    """Forked workers share the descriptor, so closing it would not release the lock."""
    import fcntl

    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
