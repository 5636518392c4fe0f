"""Matching what a user typed to a list of names."""

import difflib
from collections.abc import Iterable, Mapping

from jitcore.errors import InvalidValue


def choose(
    what: str, given: object, choices: Iterable[str], nicknames: Mapping[str, str] | None = None
) -> str:
    """Return the choice that `given` spells, in any letter case, or suggest the nearest one."""
    spellings = {_plain(choice): choice for choice in choices}
    spelling = _plain(str(given))
    if isinstance(given, str) and spelling in spellings:
        return spellings[spelling]
    known = {**(nicknames or {}), **spellings}
    near = difflib.get_close_matches(spelling, known, n=1)
    near += [name for name in known if spelling in name.split("_")]
    hint = f" Did you mean {known[near[0]]!r}?" if near else ""
    raise InvalidValue(
        f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(spellings.values())}."
    )


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")
