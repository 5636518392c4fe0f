"""Compressing the weights of a graph, one at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jitcore.compress.encodings import Encoder, Plan
from jitcore.compress.planning import Planner
from jitcore.compress.scheme import NO_SMALLER, TensorReport, recover, unfit_by_range, value_range
from jitcore.compress.weights import NotAWeight, not_learned
from jitcore.config import Config
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import home_of


def compress_weights(
    editor: Editor, config: Config, progress: Callable[[int, int], None]
) -> Iterator[TensorReport]:
    """Compress each weight in the model's present opset, and yield a record of every tensor."""
    planner = Planner(editor, config, editor.opset)
    candidates = list(planner.candidates())
    for done, (value, tensor) in enumerate(candidates):
        progress(done, len(candidates))
        try:
            yield _compress(planner.plan(value, tensor), editor)
        except NotAWeight as reason:
            format = tensor.dtype.numpy().name
            yield TensorReport.left_alone(value.name or "", format, tensor.nbytes, str(reason))


def _compress(plan: Plan, editor: Editor) -> TensorReport:
    name, tensor, values = plan.value.name or "", plan.tensor, plan.tensor.numpy()
    low, high = value_range(values)
    looked_up = plan.product is None and not plan.others
    if reason := unfit_by_range(low, high) or not_learned(values, low, high, looked_up=looked_up):
        raise NotAWeight(reason)
    matrix = plan.layout.matrix(values)
    matrix = np.ascontiguousarray(matrix.T if plan.by_columns else matrix)
    rounded = plan.scheme.round(matrix, *((1, 0) if plan.by_columns else (0, 1)))
    encoder = Encoder(plan, rounded, editor)
    if encoder.nbytes >= tensor.nbytes:
        raise NotAWeight(NO_SMALLER)
    _, error = recover(matrix, rounded)
    if not math.isfinite(error):
        raise NotAWeight(f"would overflow {values.dtype.name}")
    # A runtime fuses a product only with codes of the product's own graph.
    alone = plan.product.node if plan.product and plan.by_columns else None
    encoder.write(alone or plan.value.producer() or next(iter(home_of(plan.value))))
    return plan.scheme.report(name, tensor.nbytes, encoder.nbytes, error)
