"""What a user should be told about a run, beyond its figures."""

from collections.abc import Iterator

from jitcore.compress.planning import REPLACEABLE
from jitcore.config import Config
from jitcore.optimizer.schedule import Schedule
from jitcore.verify import Verification

LARGE_ERROR = 0.1
"""A relative L2 error or a KL divergence above this is pointed out."""

_BEYOND_FLOAT16 = {"would overflow float16", "too close to zero for float16"}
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
    if done.lossy and config.max_error is None and _is_large(check):
        yield (
            "The error is large. Check the result on your task, or say how much error you accept "
            "with --data and --max-error."
        )
    names = {tensor.name for tensor in done.workspace.tensors}
    if names and (unknown := sorted(config.overrides.keys() - names)):
        yield f"These overrides name no float tensor of the model: {', '.join(unknown[:5])}."
    if config.activations and names and not any(t.activations for t in done.workspace.tensors):
        yield f"No layer gains from {config.activations} activations here, so all stay in float."
    if done.lossy and check.inputs == "generated" and check.verified:
        yield "Real samples (--data) show the error that you will see in use."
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


def _is_large(check: Verification) -> bool:
    """Logits can be close in L2 and still choose other tokens."""
    return any((error or 0) > LARGE_ERROR for error in (check.rel_l2, check.kl))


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
