"""One read or write on a thread of its own, so that the disk works while the caller computes."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MIN_BYTES = 1 << 20
"""A smaller read or write is over before a thread has started."""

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
