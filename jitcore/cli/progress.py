"""A progress bar for long runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from jitcore.text import printable

_REDRAWS_PER_SECOND = 4


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yield `progress(stage, done, total)`, or None unless stderr is a terminal.

    One bar appears at the first call, starts over with each stage, and is erased at the end.
    """
    console = Console(stderr=True)
    # FORCE_COLOR makes rich take a log file for a terminal.
    if not (console.file.isatty() and console.is_interactive):
        yield None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=_REDRAWS_PER_SECOND,
        redirect_stdout=False,  # it would move what is printed meanwhile to stderr
    )

    def progress(stage: str, done: int, total: int) -> None:
        description = printable(stage)
        if not bar.tasks or bar.tasks[0].description != description:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(description, total=total or None, completed=done)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, total=total or None)

    try:
        yield progress
    finally:
        if bar.live.is_started:
            bar.stop()
