"""Where a run's reports go: the terminal, and the files of --report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jitcore.cli.screen import show_on_one_screen
from jitcore.cli.terminal import as_json, show_json, warn
from jitcore.errors import InvalidValue

if TYPE_CHECKING:
    from jitcore import Report, Result

_JSON, _HTML = (".json",), (".html", ".htm")


def check_destinations(
    output: Path, reports: Sequence[Path], model: Path, other_inputs: Sequence[Path | None]
) -> None:
    """Refuse before the work, not after it. Only the model may be replaced by the output."""
    from jitcore.io.atomic import check_writable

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


def save_reports(result: "Result", paths: Sequence[Path], model: str, output: Path) -> None:
    from jitcore.io.atomic import write_atomically

    for path in paths:
        if path.suffix.lower() in _JSON:
            text = as_json(result.report.to_dict())
        else:
            from jitcore.report.page import report_page

            text = report_page(result, model, output)
        write_atomically(path, text.encode())


def show_report(report: "Report", written: Sequence[Path], *, quiet: bool, json: bool) -> None:
    from jitcore.report import summary

    if json:
        show_json(report.to_dict())
    elif not quiet:
        wrote = ("Wrote", ", ".join(map(str, written)))
        essentials = [*summary.headlines(report), *summary.details(report), wrote]
        show_on_one_screen(essentials, summary.notes(report), summary.pass_table(report.passes))
    if (json or quiet) and not report.verification.verified:
        warn(summary.verdict(report.verification))


def _real(path: Path) -> str:
    """Unlike `resolve`, this does not raise at a loop of links."""
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 - nor at an unknown user
