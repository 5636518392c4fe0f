"""Declaring arguments, options and examples. Their help is plain text; typer reads it as markup."""

from typing import Any

import typer
from rich.markup import escape

MODEL_HELP = "An ONNX file, a safetensors file or folder, or hf://OWNER/NAME[/FILE]."


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=escape(help), show_default=False)


def option(panel: str | None, metavar: str, help: str, *names: str) -> Any:
    return typer.Option(
        *names,
        metavar=metavar,
        help=escape(help),
        rich_help_panel=panel,
        show_default=False,
        readable=False,
    )


def switch(panel: str | None, help: str, *names: str) -> Any:
    """An option without a value. With no metavar at all, typer would show `<bool>`."""
    return option(panel, "", help, *names)


def json_switch(panel: str | None = None) -> Any:
    return switch(panel, "Print everything as JSON, and nothing else.", "--json")


def examples(commands: dict[str, str]) -> str:
    """The end of a command's help: for each purpose, the arguments that serve it."""
    pairs = (f"[dim]{why}:[/]\n  jitcore {escape(line)}" for why, line in commands.items())
    return "\n\n".join(["[bold]Examples[/]", *pairs])
