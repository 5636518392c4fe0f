"""Putting numbers, names, tables and records into text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, Self

Line = tuple[str, str]
"""A label and its text."""


class Alert(str):
    """A text that begins with a `headline`, such as NOT VERIFIED, which views make stand out."""

    headline: str

    def __new__(cls, headline: str, rest: str = "") -> Self:
        alert = super().__new__(cls, headline + rest)
        alert.headline = headline
        return alert


def as_json(value: object) -> str:
    """In ASCII, where no name can steer the terminal."""
    return json.dumps(value, indent=2, allow_nan=False, default=_encodable) + "\n"


def plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in JSON's own types: records become dicts, and findings their sentences."""
    return dict(json.loads(json.dumps(fields, default=_encodable)))


def _encodable(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return vars(value) if is_dataclass(value) else value.item()  # a NumPy scalar


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(texts: Sequence[str], most: int) -> str:
    """The first few, and a count of the rest."""
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if texts[most:] else "")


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
