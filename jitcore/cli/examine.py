"""`jitcore compare` and `jitcore inspect`."""

from pathlib import Path
from typing import Annotated

from jitcore.cli.console import errors_as_exit_codes, show_json, show_lines, show_table, warn
from jitcore.cli.flags import MODEL_HELP, argument, json_switch, option
from jitcore.cli.progress import progress_bar
from jitcore.cli.startup import import_optimizer

COMPARE_EXAMPLES = {
    "On generated inputs": "compare model.onnx small.onnx",
    "On your samples, for a script": "compare model.onnx small.onnx --data samples.npz --json",
}
INSPECT_EXAMPLES = {
    "An ONNX model": "inspect model.onnx",
    "Every tensor of a checkpoint": "inspect checkpoint --json",
}


def compare(
    a: Annotated[str, argument("A", f"The reference. {MODEL_HELP}")],
    b: Annotated[str, argument("B", "The model to measure against it.")],
    data: Annotated[
        Path | None, option(None, "SAMPLES", "Real inputs: .npz, .npy or a folder.")
    ] = None,
    as_json: Annotated[bool, json_switch()] = False,
) -> None:
    """Measure the error, size and latency of one model against another."""
    import_optimizer()
    from jitcore.examine import comparison, terminal

    with errors_as_exit_codes(), progress_bar("reading the models") as progress:
        result = comparison.compare(a, b, data, progress)
    if as_json:
        show_json(result.to_dict())
        if not result.found.is_complete:
            warn(terminal.error_text(result))
    else:
        show_lines([("A", a), ("B", b), *terminal.comparison_lines(result)])
        show_table(terminal.difference_table(result))


def inspect(
    model: Annotated[str, argument("MODEL", MODEL_HELP)],
    as_json: Annotated[bool, json_switch()] = False,
) -> None:
    """Show a model's interface, its operators, and where its bytes are."""
    import_optimizer()
    from jitcore.examine import terminal
    from jitcore.examine.contents import contents_of, open_model

    with errors_as_exit_codes(), progress_bar("reading the model"):
        contents = contents_of(open_model(model))
    if as_json:
        show_json(contents.to_dict())
    else:
        show_lines([("Model", model), *terminal.contents_lines(contents)])
        show_table(terminal.largest_tensors(contents))
