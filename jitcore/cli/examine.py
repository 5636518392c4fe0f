"""`jitcore compare` and `jitcore inspect`."""

from pathlib import Path
from typing import Annotated

from jitcore.cli.flags import DATA_HELP, MODEL_HELP, argument, json_flag, option
from jitcore.cli.progress import progress_bar
from jitcore.cli.startup import import_optimizer
from jitcore.cli.terminal import errors_as_exit_codes, show_json, show_pairs, show_table, warn


def compare(
    a: Annotated[str, argument("A", f"The reference. {MODEL_HELP}")],
    b: Annotated[str, argument("B", "The model to measure against it.")],
    data: Annotated[Path | None, option(None, "SAMPLES", DATA_HELP)] = None,
    as_json: Annotated[bool, json_flag()] = False,
) -> None:
    """Measure the error, size and latency of one model against another."""
    import_optimizer()
    from jitcore.examine import comparison, wording

    with errors_as_exit_codes(), progress_bar("reading the models") as progress:
        result = comparison.compare(a, b, data, progress)
    if as_json:
        show_json(result.to_dict())
        if not result.findings.is_complete:
            warn(wording.error_text(result))
    else:
        show_pairs([("A", a), ("B", b), *wording.comparison_lines(result)])
        show_table(wording.difference_table(result))


def inspect(
    model: Annotated[str, argument("MODEL", MODEL_HELP)],
    as_json: Annotated[bool, json_flag()] = False,
) -> None:
    """Show a model's interface, its operators, and where its bytes are."""
    import_optimizer()
    from jitcore.examine import wording
    from jitcore.examine.contents import contents_of, open_model

    with errors_as_exit_codes(), progress_bar("reading the model"):
        contents = contents_of(open_model(model))
    if as_json:
        show_json(contents.to_dict())
    else:
        show_pairs([("Model", model), *wording.contents_lines(contents)])
        show_table(wording.largest_tensors(contents))
