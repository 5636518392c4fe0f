"""Slow steps deep in the library, told to a command's progress bar. Otherwise nobody hears."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

watchers: list[Callable[[str | None], None]] = []
"""Each is called with what has begun, and with None when that has ended."""


@contextmanager
def busy(what: str) -> Iterator[None]:
    for tell in watchers:
        tell(what)
    try:
        yield
    finally:
        for tell in watchers:
            tell(None)
