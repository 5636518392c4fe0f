"""The commands, and the options that come before them."""

from typing import Annotated

import typer

import jitcore
from jitcore.cli.examine import compare, inspect
from jitcore.cli.info import info, passes
from jitcore.cli.optimize import optimize
from jitcore.cli.terminal import show_lines


def _plain(name: str) -> str:
    """Names may be in any letter case, except that -o and -O differ."""
    return name if len(name) == 1 else name.lower().replace("_", "-")


app = typer.Typer(
    help="Get a model ready for inference: smaller, faster, and checked against the original.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",  # for the panels; jitcore.cli.flags escapes the texts
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": _plain},
)
for command in (optimize, compare, inspect, passes, info):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        show_lines([f"jitcore {jitcore.__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass
