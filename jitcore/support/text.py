"""Putting numbers, names and tables into text."""

import json
from collections.abc import Iterable, Sequence

Line = tuple[str, str]
"""A label and its text."""

NOT_VERIFIED, NOT_COMPARED = "NOT VERIFIED", "NOT COMPARED"
"""The command shows these in colour."""


def as_json(value: object) -> str:
    """In ASCII, where no name can steer the terminal."""
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def bracketed(dims: Iterable[object]) -> str:
    return f"[{','.join(map(str, dims))}]"


def human_bytes(count: float, spec: str | None = None) -> str:
    """`spec` is a format for the number, in place of the usual one or two decimals."""
    for unit, size, usual in (("GB", 1e9, ".2f"), ("MB", 1e6, ".1f"), ("kB", 1e3, ".1f")):
        if abs(count) >= size:
            return f"{count / size:{spec or usual}} {unit}"
    return f"{count:{spec or ''}} B"


def shortened(text: str, width: int) -> str:
    """Cut from the middle, since names in a model differ at their ends."""
    text = printable(text)
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[head + 3 - width :]}"


def columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Lay rows out as lines. `alignments` holds < or > for each column."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in cells]
