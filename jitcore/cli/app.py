"""The commands, and the options that come before them."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import jitcore
from jitcore.cli import examine, info, optimize
from jitcore.cli.console import show_text
from jitcore.cli.flags import examples

_EXAMPLES = {
    "See what a model holds": "inspect model.onnx",
    "Shrink it to a quarter": "optimize model.onnx -o small.onnx --weights int8",
    "Measure the difference": "compare model.onnx small.onnx",
    "List the flags of a command": "optimize --help",
}


class _HelpAsSwitch:
    """Typer makes --help itself, and would show it as taking a `<bool>`."""

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.metavar = ""
        return option


class _AppGroup(_HelpAsSwitch, TyperGroup): ...


class _AppCommand(_HelpAsSwitch, TyperCommand): ...


def _normalized(name: str) -> str:
    """Names may be in any letter case, except that -o and -O differ."""
    return name if len(name) == 1 else name.lower().replace("_", "-")


app = typer.Typer(
    cls=_AppGroup,
    help="Get a model ready for inference: smaller, faster, and checked against the original.",
    epilog=examples(_EXAMPLES),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",  # for the panels; jitcore.cli.flags escapes the texts
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": _normalized},
)
app.command(cls=_AppCommand, epilog=examples(optimize.EXAMPLES))(optimize.optimize)
app.command(cls=_AppCommand, epilog=examples(examine.COMPARE_EXAMPLES))(examine.compare)
app.command(cls=_AppCommand, epilog=examples(examine.INSPECT_EXAMPLES))(examine.inspect)
app.command(cls=_AppCommand)(info.passes)
app.command(cls=_AppCommand)(info.info)


def _show_version(asked: bool) -> None:
    if asked:
        show_text(f"jitcore {jitcore.__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", metavar="", help="Show the version.", callback=_show_version, is_eager=True
)


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass
