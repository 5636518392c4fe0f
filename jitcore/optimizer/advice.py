"""What a user should be told about a run, beyond its figures."""

from collections.abc import Iterator

from jitcore.compress.planning import REPLACEABLE
from jitcore.compress.scheme import Scheme
from jitcore.config import Config
from jitcore.optimizer.schedule import Schedule
from jitcore.verify import Verification

LARGE_ERROR = 0.1
"""A relative L2 error above this is pointed out."""

_COMPRESSION_SETTINGS = (
    "weights",
    "granularity",
    "block_size",
    "integer_matmul",
    "min_elements",
    "min_rank",
    "exclude",
)


def advice(config: Config, done: Schedule, check: Verification) -> Iterator[str]:
    reasons = {tensor.reason for tensor in done.workspace.tensors}
    if done.lossy and (check.rel_l2 or 0) > LARGE_ERROR:
        remedy = f", or try {_finer_settings(config)}" if None in reasons else ""
        yield f"The error is large. Check the result on your task{remedy}."
    if done.lossy and check.inputs == "generated" and check.verified:
        yield "Real samples (--data) show the error that you will see in use."
    for pattern in config.exclude if reasons else ():
        if f"excluded by {pattern!r}" not in reasons:
            yield f"The exclude pattern {pattern!r} kept no tensor from being compressed."
    if REPLACEABLE in reasons:
        yield (
            "Weights that are also inputs of the model stay in float. To compress them, take them "
            "out of its inputs; in PyTorch, export with keep_initializers_as_inputs=False."
        )
    yield from _idle_settings(config, done)


def _finer_settings(config: Config) -> str:
    scheme = Scheme.of(config)
    options = ["--weights int8"] if scheme.format != "int8" else []
    if scheme.block_size is None or scheme.block_size > 32:
        options.append("--block-size 32")
    return " or ".join([*options, "--exclude for the tensors with the largest errors"])


def _idle_settings(config: Config, done: Schedule) -> Iterator[str]:
    compression, plain = done.reports.get("weight_compression"), Config()
    if compression is None or compression.applied:
        return
    if idle := [
        key for key in _COMPRESSION_SETTINGS if getattr(config, key) != getattr(plain, key)
    ]:
        unasked = config.preserve_precision or not config.weight_compression
        remedy = " Ask for it with --weights int8." if unasked else ""
        yield (
            f"{', '.join(idle)} had no effect, as compression did not run "
            f"({compression.reason}).{remedy}"
        )
