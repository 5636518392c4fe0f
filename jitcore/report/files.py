"""Saving a report as JSON or HTML, as `--report` does."""

import os
from collections.abc import Sequence
from pathlib import Path

from jitcore.errors import InvalidValue
from jitcore.io.atomic import check_writable, write_atomically
from jitcore.report import Result
from jitcore.report.page import report_page
from jitcore.support.text import as_json

_JSON, _HTML = (".json",), (".html", ".htm")


def check_destinations(
    output: Path, reports: Sequence[Path], model: Path, other_inputs: Sequence[Path | None]
) -> None:
    """Refuse before the work, not after it. Only the model may be replaced by the output."""
    inputs = {_real(path) for path in other_inputs if path is not None}
    if _real(output) in inputs:
        raise InvalidValue(f"The output {output} would overwrite an input. Choose another name.")
    own = {_real(model), _real(output)}
    for report in reports:
        if report.suffix.lower() not in (*_JSON, *_HTML):
            raise InvalidValue(f"--report takes a name that ends in .json or .html, not {report}.")
        in_a_checkpoint = _real(report.parent) in own and (
            report.name.endswith(("config.json", ".index.json"))
            or report.name.startswith(("tokenizer.", "vocab.", "special_tokens_map."))
        )
        if in_a_checkpoint or _real(report) in inputs | own:
            raise InvalidValue(f"The report {report} would overwrite another file of this run.")
        check_writable(report)


def save_report(result: Result, path: Path, model: str, output: Path) -> None:
    """`model` and `output` are for the page's heading."""
    is_json = path.suffix.lower() in _JSON
    text = as_json(result.report.to_dict()) if is_json else report_page(result, model, output)
    write_atomically(path, text.encode())


def _real(path: Path) -> str:
    """Unlike Path's methods, these raise neither at a loop of links nor at an unknown user."""
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111
