"""Fitting a report on one screen."""

from collections.abc import Sequence

from jitcore.cli.terminal import Pairs, height, show_pairs, show_table

ROWS = 23
"""Of 24, since the next prompt takes one."""

_LONGEST_NOTE = 400


def show_on_one_screen(essentials: Pairs, notes: Sequence[str], table: Sequence[str]) -> None:
    """The table gives way to the notes. Notes that still do not fit are counted."""
    noted = [("Note", _clipped(note)) for note in notes]
    pairs, shown = [*essentials, *noted], len(noted)
    while shown > 1 and height(pairs) > ROWS:
        shown = min(shown - 1, ROWS)
        rest = ("Note", f"And {len(noted) - shown:,} more, which --report and --json include.")
        pairs = [*essentials, *noted[:shown], rest]
    show_pairs(pairs)
    if height(pairs) + 1 + sum(height([("", line[2:])]) for line in table) <= ROWS:
        show_table(table)


def _clipped(note: str) -> str:
    return note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}..."
