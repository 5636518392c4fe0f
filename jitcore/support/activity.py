"""Lets a slow step deep in the library, such as a compilation, show in a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

watchers: list[Callable[[str | None], None]] = []
"""Each is called with a step's description when it begins, and with None when it ends."""


@contextmanager
def busy(what: str) -> Iterator[None]:
    for tell in watchers:
        tell(what)
    try:
        yield
    finally:
        for tell in watchers:
            tell(None)
