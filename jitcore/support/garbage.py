"""Keeping Python's cycle collector from walking a large graph again and again."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Objects made between two collections. Python's default is 700, or 2,000 since 3.13.
_THRESHOLD = 100_000

_lock = threading.Lock()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect less often in here. The setting is the process's, so the first to enter restores it.

    A graph is some twenty objects a node, nearly all of which live until the end.
    """
    with _lock:
        before = gc.get_threshold()
        raised = (_THRESHOLD, *before[1:])
        raises = 0 < before[0] < _THRESHOLD
        if raises:
            gc.set_threshold(*raised)
    try:
        yield
    finally:
        with _lock:
            if raises and gc.get_threshold() == raised:
                gc.set_threshold(*before)
