"""Declaring arguments and options. Their help is plain text, though typer reads it as markup."""

from typing import Any

import typer
from rich.markup import escape

MODEL_HELP = "An ONNX file, a safetensors file or folder, or hf://OWNER/NAME[/FILE]."
DATA_HELP = "Real inputs: .npz, .npy or a folder."


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=escape(help), show_default=False)


def option(panel: str | None, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(
        *names,
        metavar=metavar,
        help=escape(help),
        rich_help_panel=panel,
        show_default=False,
        readable=False,
    )


def json_flag(panel: str | None = None) -> Any:
    return option(panel, None, "Print everything as JSON, and nothing else.", "--json")
