"""`jitcore optimize`."""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import jitcore
from jitcore.cli.progress import progress_bar
from jitcore.cli.startup import import_optimizer
from jitcore.cli.terminal import errors_as_exit_codes, show_lines, show_pairs
from jitcore.config import WEIGHT_FORMATS, Config, layered, read_settings
from jitcore.errors import InvalidValue


def _option(panel: str, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(
        *names,
        metavar=metavar,
        help=help,
        rich_help_panel=panel,
        show_default=False,
        readable=False,
    )


_MAKE, _WEIGHTS, _CHECK = "What to make", "Compression", "Checking and reporting"
_MODEL_HELP = "An ONNX file, a safetensors file or folder, or hf://OWNER/NAME[/FILE]."


def optimize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    output: Annotated[Path, _option(_MAKE, "OUT", "Where to write the result.", "-o", "--output")],
    preset: Annotated[str | None, _option(_MAKE, "NAME", "cpu, gpu, mobile, edge or wasm.")] = None,
    level: Annotated[
        int | None, _option(_MAKE, "0..3", "How far to go; 2 by default.", "-O", "--level")
    ] = None,
    config: Annotated[Path | None, _option(_MAKE, "FILE", "Settings as JSON or TOML.")] = None,
    skip: Annotated[list[str] | None, _option(_MAKE, "PASS", "Leave a pass out.")] = None,
    opset: Annotated[int | None, _option(_MAKE, "N", "Raise the opset to N.")] = None,
    input_shape: Annotated[
        list[str] | None, _option(_MAKE, "NAME=1,3,224,224", "Fix the shape of an input.")
    ] = None,
    external_data: Annotated[
        bool, _option(_MAKE, None, "Put the weights in a second file.", "--external-data")
    ] = False,
    scheduler: Annotated[
        str | None, _option(_MAKE, "ADDRESS", "Compress a checkpoint's shards on a Dask cluster.")
    ] = None,
    weights: Annotated[
        str | None, _option(_WEIGHTS, "FORMAT", f"Compress to one of: {', '.join(WEIGHT_FORMATS)}.")
    ] = None,
    granularity: Annotated[
        str | None, _option(_WEIGHTS, "KIND", "One scale per tensor, channel or block.")
    ] = None,
    block_size: Annotated[int | None, _option(_WEIGHTS, "N", "Weights that share a scale.")] = None,
    integer_matmul: Annotated[
        bool | None,
        _option(
            _WEIGHTS,
            None,
            "Multiply by the codes, in less memory, or decode them as the model loads.",
            "--integer-matmul/--float-matmul",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, _option(_WEIGHTS, "GLOB", "Keep these tensors or nodes in float.")
    ] = None,
    max_error: Annotated[
        str | None, _option(_WEIGHTS, "E", "Find the smallest model within this error, such as 5%.")
    ] = None,
    metric: Annotated[str | None, _option(_WEIGHTS, "NAME", "rel_l2, kl or top1.")] = None,
    activations: Annotated[
        str | None, _option(_WEIGHTS, "KIND", "Run layers on integers: dynamic or static.")
    ] = None,
    data: Annotated[
        Path | None, _option(_CHECK, "SAMPLES", "Real inputs: .npz, .npy or a folder.")
    ] = None,
    no_verify: Annotated[
        bool, _option(_CHECK, None, "Do not run the result against the original.", "--no-verify")
    ] = False,
    benchmark: Annotated[bool, _option(_CHECK, None, "Time both models.", "--benchmark")] = False,
    report: Annotated[Path | None, _option(_CHECK, "FILE.json", "Save the full report.")] = None,
) -> None:
    """Clean a model, compress its weights if asked, and verify the result."""
    import_optimizer()
    from jitcore.io.atomic import write_atomically
    from jitcore.optimizer.checkpoints.workers import dask_executor
    from jitcore.optimizer.summary import headlines, pass_table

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
        _check_destinations(output, report, Path(model), [data, config])
        chosen = Config(**settings)
        cluster = nullcontext() if scheduler is None else dask_executor(scheduler)
        with cluster as executor, progress_bar() as progress:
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
        show_pairs([("Wrote", str(output)), *headlines(result.report)])
        show_lines(["", *pass_table(result.report.passes)])
        if report is not None:
            text = json.dumps(result.report.to_dict(), indent=2, allow_nan=False)
            write_atomically(report, f"{text}\n".encode())


def _parse_shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition("=")
    sizes = re.split(r"\s*[,xX]\s*", dims.strip("[]() "))
    if not name or not all(size.isdecimal() for size in sizes):
        raise InvalidValue(f"--input-shape takes NAME=1,3,224,224, not {text!r}.")
    return name, list(map(int, sizes))


def _check_destinations(
    output: Path, report: Path | None, model: Path, other_inputs: list[Path | None]
) -> None:
    """Refuse before the work, not after it. Only the model may be replaced by the output."""
    inputs = {path.resolve() for path in other_inputs if path is not None}
    if output.resolve() in inputs:
        raise InvalidValue(f"The output {output} would overwrite an input. Choose another name.")
    if report is None:
        return
    if report.suffix.lower() != ".json" or report.is_dir():
        raise InvalidValue(f"--report takes a file name that ends in .json, not {report}.")
    in_a_checkpoint = report.parent.resolve() in (model.resolve(), output.resolve()) and (
        report.name.endswith(("config.json", ".index.json"))
        or report.name.startswith(("tokenizer.", "vocab.", "special_tokens_map."))
    )
    if in_a_checkpoint or report.resolve() in {*inputs, model.resolve(), output.resolve()}:
        raise InvalidValue(f"The report {report} would overwrite another file of this run.")
