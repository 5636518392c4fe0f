"""Writing to the terminal. Text is never read as markup, since it holds users' names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jitcore.errors import JitcoreError, VerificationError
from jitcore.text import printable

BAD_INPUT, FAILED_VERIFICATION = 2, 3


def show_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    """Labelled lines. On a terminal, a long one wraps under itself."""
    console = Console()
    pairs = list(pairs)
    width = max(len(label) for label, _ in pairs) + 2
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in pairs:
        value = Text(printable(text))
        value.highlight_words(["NOT VERIFIED"], "bold yellow")
        grid.add_row(Text(printable(label), "bold"), value)
    if console.is_terminal:
        console.print(grid)
    else:
        show_lines(f"{label:<{width}}{text}" for label, text in pairs)


def show_lines(lines: Iterable[str]) -> None:
    for line in lines:
        typer.echo(printable(line))


@contextmanager
def errors_as_exit_codes() -> Iterator[None]:
    """Print an expected error's cause and remedy, with no traceback."""
    try:
        yield
    except JitcoreError as error:
        failed = isinstance(error, VerificationError)
        text = " ".join([str(error), *getattr(error, "__notes__", ())])
        prefix = "Verification failed, and nothing was written." if failed else "Error:"
        message = Text.assemble((prefix, "bold red"), " ", printable(text))
        Console(stderr=True).print(message, soft_wrap=True)
        raise typer.Exit(FAILED_VERIFICATION if failed else BAD_INPUT) from error
