"""What a user should be told about a run, beyond its figures."""

from collections.abc import Iterator

import onnx_ir as ir

from jitcore.compress.planning import REPLACEABLE
from jitcore.config import Config
from jitcore.graph.nodes import opset_of
from jitcore.graph.operators import NEWEST_OPSET, OLDEST_OPSET
from jitcore.optimizer.schedule import Schedule

_BEYOND_FLOAT16 = {"would overflow float16", "too close to zero for float16"}
_SHARES = ("rel_l2", "top1")
_COMPRESSION_SETTINGS = (
    "weights",
    "granularity",
    "block_size",
    "integer_matmul",
    "min_elements",
    "min_rank",
    "exclude",
)


def advice(config: Config, done: Schedule) -> Iterator[str]:
    reasons = {tensor.reason for tensor in done.workspace.tensors}
    names = {tensor.name for tensor in done.workspace.tensors}
    if names and (unknown := sorted(config.overrides.keys() - names)):
        yield f"These overrides name no float tensor of the model: {', '.join(unknown[:5])}."
    if config.activations and names and not any(t.activations for t in done.workspace.tensors):
        yield f"No layer gains from {config.activations} activations here, so all stay in float."
    for pattern in config.exclude if reasons else ():
        if f"excluded by {pattern!r}" not in reasons:
            yield f"The exclude pattern {pattern!r} kept no tensor from being compressed."
    if config.weights == "float16" and reasons & _BEYOND_FLOAT16:
        yield "Weights beyond the range of float16 were left alone. bfloat16 would hold them."
    if REPLACEABLE in reasons:
        yield (
            "Weights that are also inputs of the model stay in float. To compress them, take them "
            "out of its inputs; in PyTorch, export with keep_initializers_as_inputs=False."
        )
    yield from _idle_settings(config, done)
    yield from _likely_mistakes(config, done)


def _likely_mistakes(config: Config, done: Schedule) -> Iterator[str]:
    if config.max_error is not None and config.max_error > 1 and config.metric in _SHARES:
        budget = f"{config.max_error:g}"
        yield f"A budget of {budget} allows {config.max_error:.0%}. For per cent, write {budget}%."
    opset = opset_of(done.model) if isinstance(done.model, ir.Model) else 0
    if config.level and opset > NEWEST_OPSET:
        yield (
            f"No built-in pass ran, as opset {opset} is newer than the installed onnx knows "
            f"({NEWEST_OPSET}). Upgrade onnx, or export the model in an older opset."
        )
    elif config.level and 0 < opset < OLDEST_OPSET:
        yield (
            f"No built-in pass ran, as opset {opset} is older than {OLDEST_OPSET}. Export the "
            "model again, or raise its opset with onnx.version_converter."
        )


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
