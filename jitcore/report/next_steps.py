"""What to try after a run, chosen from what that run measured."""

import decimal
import glob
import itertools
import shlex
from collections.abc import Iterator
from statistics import median

from jitcore.compress import TensorReport
from jitcore.report.measurements import Measurements
from jitcore.support.text import human_bytes
from jitcore.verify.scores import names_scores

LARGE_ERROR = 0.1
"""A relative L2 error or a KL divergence above this is pointed out."""

_MOST_STEPS = 2
_SLOWER = 0.9  # a speed-up nearer to 1 may be noise
_WORTH_A_RUN = 0.97  # the share of the size that another run must get below
_OUTLIER = 2  # times the median error
_SMALLEST_WEIGHTS = 4096  # bytes: less than one tensor that compression would take
_INT8_SHARE = {"float32": "a quarter", "float16": "half", "bfloat16": "half"}


def next_steps(report: Measurements) -> list[str]:
    """At most two suggestions, the more pressing first."""
    if report.nodes_before:
        steps = itertools.chain(_for_trust(report), _for_speed(report), _for_size(report))
        return list(itertools.islice(itertools.chain(steps, _untried(report)), _MOST_STEPS))
    return list(_without_a_graph(report))[:_MOST_STEPS]


def judges_scores(report: Measurements) -> bool:
    """Whether KL and top-1 mean anything here. For hidden states and embeddings they do not."""
    asked = report.config.metric in ("kl", "top1")
    return asked or any(map(names_scores, report.verification.outputs))


def _for_trust(report: Measurements) -> Iterator[str]:
    check, config = report.verification, report.config
    if not check.verified and check.remedy is None:
        yield "jitcore compare ORIGINAL RESULT runs both models and shows the error."
    if report.precision_preserved or not check.verified or config.max_error is not None:
        return
    # Logits can be close in L2 and still choose other tokens.
    errors = check.rel_l2, check.kl if judges_scores(report) else None
    if any((error or 0) > LARGE_ERROR for error in errors):
        data = "" if check.inputs == "data" else "--data SAMPLES "
        yield f"The error is large. Test your task, or cap it: {data}--max-error 5%."
    elif check.inputs == "generated":
        yield "--data SAMPLES calibrates on real inputs, and shows the error on them."


def _for_speed(report: Measurements) -> Iterator[str]:
    if report.speedup is None or report.speedup >= _SLOWER:
        return
    if report.precision_preserved:
        if report.config.level > 1:
            yield f"The result was slower here. Time -O {report.config.level - 1} too."
    elif report.config.activations:
        yield "The result was slower here. Time it without --activations."
    elif report.config.integer_matmul is not False:
        yield "The result was slower here. --float-matmul decodes the weights once, at load."


def _for_size(report: Measurements) -> Iterator[str]:
    config, check = report.config, report.verification
    if config.max_error is not None:
        smaller = [
            trial
            for trial in report.trials
            if trial.error > config.max_error and trial.bytes < _WORTH_A_RUN * report.bytes_after
        ]
        if smaller:
            near = min(smaller, key=lambda trial: trial.error)
            plan = f"a plan of {human_bytes(near.bytes)} that was tried"
            yield f"--max-error {_rounded_up(near.error)} admits {plan}."
        elif report.trials and config.weights is None and _mostly(report.tensors, "int8"):
            yield f"--max-error {_rounded_up(2 * config.max_error)} leaves more room for int4."
    elif "weight_compression" not in report.applied_passes:
        dtype = max(_INT8_SHARE, key=lambda name: report.bytes_by_type.get(name, 0))
        size = report.bytes_by_type.get(dtype, 0)
        if size >= max(report.bytes_after / 2, _SMALLEST_WEIGHTS):
            yield (
                f"--weights int8 stores the {human_bytes(size)} of {dtype} in about "
                f"{_INT8_SHARE[dtype]}."
            )
    elif _mostly(report.tensors, "int8") and 0 < (check.error or 0) < LARGE_ERROR / 3:
        data = "" if check.inputs == "data" else "--data SAMPLES "
        budget = _rounded_up(3 * (check.error or 0))
        instead = ", in place of --weights," if config.weights else ""
        yield f"{data}--max-error {budget}{instead} looks for a smaller mix of int4 and int8."


def _untried(report: Measurements) -> Iterator[str]:
    if report.config.level < 2 and report.speedup is None:
        yield "-O 2 also fuses operators and removes Transposes."
    if report.verification.verified and report.latency is None:
        yield "--benchmark times both models."


def _without_a_graph(report: Measurements) -> Iterator[str]:
    errors = [(item.error, item.name) for item in report.tensors if item.error is not None]
    if not errors:
        return
    (worst, name), middle = max(errors), median(error for error, _ in errors)
    if worst > _OUTLIER * middle:
        yield f"--exclude {shlex.quote(glob.escape(name))} keeps the worst tensor in float."
    if _mostly(report.tensors, "int8"):
        yield "--weights int4 about halves the compressed tensors, at a larger error."
    elif _mostly(report.tensors, "float16") or _mostly(report.tensors, "bfloat16"):
        yield "--weights int8 about halves the compressed tensors, at a larger error."
    else:
        yield "If your task suffers, --weights int8 has a smaller error."


def _mostly(tensors: list[TensorReport], format: str) -> bool:
    sizes = [(item.format, item.bytes_after) for item in tensors if item.reason is None]
    return 2 * sum(size for name, size in sizes if name == format) > sum(s for _, s in sizes)


def _rounded_up(error: float) -> str:
    """To two digits, so that the budget which is suggested does admit this error."""
    digits = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(repr(error))
    return f"{float(digits):g}"
