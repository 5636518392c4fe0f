"""`jitcore optimize`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import jitcore
from jitcore.cli.flags import DATA_HELP, MODEL_HELP, argument, json_flag, option
from jitcore.cli.progress import progress_bar
from jitcore.cli.reports import check_destinations, save_reports, show_report
from jitcore.cli.startup import import_optimizer
from jitcore.cli.terminal import errors_as_exit_codes
from jitcore.config import WEIGHT_FORMATS, Config, layered, read_settings
from jitcore.errors import InvalidValue

_MAKE, _WEIGHTS, _CHECK = "What to make", "Compression", "Checking and reporting"


def optimize(
    model: Annotated[str, argument("MODEL", MODEL_HELP)],
    output: Annotated[str, option(_MAKE, "OUT", "Where to write the result.", "-o", "--output")],
    preset: Annotated[str | None, option(_MAKE, "NAME", "cpu, gpu, mobile, edge or wasm.")] = None,
    level: Annotated[
        int | None, option(_MAKE, "0..3", "How far to go; 2 by default.", "-O", "--level")
    ] = None,
    config: Annotated[Path | None, option(_MAKE, "FILE", "Settings as JSON or TOML.")] = None,
    skip: Annotated[list[str] | None, option(_MAKE, "PASS", "Leave a pass out.")] = None,
    opset: Annotated[int | None, option(_MAKE, "N", "Raise the opset to N.")] = None,
    input_shape: Annotated[
        list[str] | None, option(_MAKE, "NAME=1,3,224,224", "Fix the shape of an input.")
    ] = None,
    external_data: Annotated[
        bool, option(_MAKE, None, "Put the weights in a second file.", "--external-data")
    ] = False,
    scheduler: Annotated[
        str | None, option(_MAKE, "ADDRESS", "Compress a checkpoint's shards on a Dask cluster.")
    ] = None,
    weights: Annotated[
        str | None, option(_WEIGHTS, "FORMAT", f"Compress to one of: {', '.join(WEIGHT_FORMATS)}.")
    ] = None,
    granularity: Annotated[
        str | None, option(_WEIGHTS, "KIND", "One scale per tensor, channel or block.")
    ] = None,
    block_size: Annotated[int | None, option(_WEIGHTS, "N", "Weights that share a scale.")] = None,
    integer_matmul: Annotated[
        bool | None,
        option(
            _WEIGHTS,
            None,
            "Multiply by the codes, in less memory, or decode them as the model loads.",
            "--integer-matmul/--float-matmul",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, option(_WEIGHTS, "GLOB", "Keep these tensors or nodes in float.")
    ] = None,
    max_error: Annotated[
        str | None, option(_WEIGHTS, "E", "Find the smallest model within this error, such as 5%.")
    ] = None,
    metric: Annotated[str | None, option(_WEIGHTS, "NAME", "rel_l2, kl or top1.")] = None,
    activations: Annotated[
        str | None, option(_WEIGHTS, "KIND", "Run layers on integers: dynamic or static.")
    ] = None,
    data: Annotated[Path | None, option(_CHECK, "SAMPLES", DATA_HELP)] = None,
    no_verify: Annotated[
        bool, option(_CHECK, None, "Do not run the result against the original.", "--no-verify")
    ] = False,
    benchmark: Annotated[bool, option(_CHECK, None, "Time both models.", "--benchmark")] = False,
    report: Annotated[
        list[Path] | None,
        option(_CHECK, "FILE", "Save the report as .json or .html; repeat for both."),
    ] = None,
    as_json: Annotated[bool, json_flag(_CHECK)] = False,
    quiet: Annotated[
        bool, option(_CHECK, None, "Print only errors, and NOT VERIFIED.", "-q", "--quiet")
    ] = False,
) -> None:
    """Clean a model, compress its weights if asked, and verify the result."""
    import_optimizer()
    from jitcore.checkpoints.workers import dask_executor
    from jitcore.io.sources import as_path

    with errors_as_exit_codes():
        flags = {
            "level": level,
            "skip": skip,
            "opset": opset,
            "input_shapes": dict(map(_parse_shape, input_shape)) if input_shape else None,
            "weights": weights,
            "granularity": granularity,
            "block_size": block_size,
            "integer_matmul": integer_matmul,
            "exclude": exclude,
            "max_error": max_error,
            "metric": metric,
            "activations": activations,
        }
        settings = layered(
            {} if preset is None else {"preset": preset},
            read_settings(config) if config else {},
            {name: value for name, value in flags.items() if value is not None},
        )
        reports = [as_path(path) for path in report or []]
        check_destinations(Path(output), reports, Path(model), [data, config])
        chosen = Config(**settings)
        cluster = nullcontext() if scheduler is None else dask_executor(scheduler)
        with progress_bar("reading the model", quiet=quiet) as progress, cluster as executor:
            result = jitcore.optimize(
                model,
                output,
                config=chosen,
                data=data,
                verify=not no_verify,
                benchmark=benchmark,
                external_data=external_data or None,
                executor=executor,
                progress=progress,
            )
        written = [Path(output)]
        try:
            save_reports(result, reports, model, Path(output))
            written += reports
        finally:  # the model is in place, whatever becomes of these files
            show_report(result.report, written, quiet=quiet, json=as_json)


def _parse_shape(text: str) -> tuple[str, str]:
    name, _, dims = text.rpartition("=")
    if not name:
        raise InvalidValue(
            f"--input-shape takes NAME=1,3,224,224, not {text!r}. Put the input's name first."
        )
    return name, dims
