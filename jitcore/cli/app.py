"""The commands and their flags."""

import io
import sys
from typing import Annotated

import typer

import jitcore
from jitcore.cli.info import info, passes
from jitcore.cli.optimize import optimize

app = typer.Typer(
    help="Get a model ready for inference: smaller, faster, and checked against the original.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (optimize, passes, info):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jitcore {jitcore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the code page
    app(prog_name="jitcore")
