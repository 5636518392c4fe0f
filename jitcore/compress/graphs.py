"""Compressing the weights of a graph: choosing an encoding for each, then writing it."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from jitcore.compress.encodings import Encoder, Plan
from jitcore.compress.scheme import (
    Scheme,
    TensorReport,
    recover,
    unfit_by_config,
    unfit_by_range,
    value_range,
)
from jitcore.compress.weights import FLOATS, NotAWeight, Reader, not_learned, readers_of
from jitcore.config import TARGETS, Config
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import (
    attribute,
    defined_in,
    graphs_in,
    home_of,
    is_op,
    optional,
    tensor_of,
)

# The block sizes that onnxruntime's integer matrix kernels have.
_FUSED_BLOCK_SIZES = (None, 16, 32, 64, 128, 256)


def plan_compression(editor: Editor, config: Config, opset: int) -> list[Plan | TensorReport]:
    """A plan for each float constant, or why there is none. Fast encodings may need `opset`."""
    plans: list[Plan | TensorReport] = []
    for graph in graphs_in(editor.model.graph):
        for value in defined_in(graph):
            tensor = value.const_value if value.is_graph_input() else tensor_of(value)
            if tensor is None or tensor.dtype not in FLOATS or tensor.size == 1:
                continue
            try:
                plans.append(_plan(value, tensor, editor, config, opset))
            except NotAWeight as reason:
                plans.append(_left_alone(value, tensor, str(reason)))
    return plans


def compress_weights(
    editor: Editor, config: Config, progress: Callable[[int, int], None]
) -> Iterator[TensorReport]:
    """Compress each weight in the model's present opset, and yield a record of every tensor."""
    plans = plan_compression(editor, config, editor.opset)
    for done, planned in enumerate(plans):
        progress(done, len(plans))
        if isinstance(planned, TensorReport):
            yield planned
            continue
        try:
            # Planned afresh: writing an earlier weight may have replaced a reader of this one.
            yield _compress(
                _plan(planned.value, planned.tensor, editor, config, editor.opset), editor
            )
        except NotAWeight as reason:
            yield _left_alone(planned.value, planned.tensor, str(reason))
    editor.move_to(None)


def _left_alone(value: ir.Value, tensor: ir.TensorProtocol, reason: str) -> TensorReport:
    format = tensor.dtype.numpy().name
    return TensorReport.left_alone(value.name or "", format, tensor.nbytes, reason)


def _plan(
    value: ir.Value, tensor: ir.TensorProtocol, editor: Editor, config: Config, opset: int
) -> Plan:
    shape = tuple(tensor.shape.numpy())
    if value.is_graph_input():
        raise NotAWeight("also an input of the model, so that callers may replace it")
    if reason := unfit_by_config([value.name], shape, config):
        raise NotAWeight(reason)
    readers = readers_of(value, shape)
    if reason := unfit_by_config([reader.node.name for reader in readers], shape, config):
        raise NotAWeight(reason)
    # Where readers disagree on the channels, a layer's view counts for more than a lookup's.
    layout = min(readers, key=lambda reader: reader.node.op_type == "Gather").layout
    scheme = Scheme.of(config)
    agreeing = [reader for reader in readers if reader.layout == layout and len(shape) == 2]
    lookups = tuple(reader for reader in agreeing if _is_row_lookup(reader, value))
    rest = [reader for reader in readers if reader not in lookups]
    plan = Plan(value, tensor, layout, scheme, None, lookups, others=bool(rest))
    # Two products on one weight are not fused, and would then dequantize it on every run.
    if len(rest) == 1 and rest[0] in agreeing and _fuses(rest[0], scheme, editor, config):
        fused = dataclasses.replace(plan, product=rest[0], others=False)
        return fused if fused.opset <= opset else plan
    return plan


def _is_row_lookup(reader: Reader, value: ir.Value) -> bool:
    node = reader.node
    return is_op(node, "Gather") and node.inputs[0] is value and reader.layout.channels == (0,)


def _fuses(reader: Reader, scheme: Scheme, editor: Editor, config: Config) -> bool:
    """Whether the target turns DequantizeLinear and this reader into one integer kernel."""
    node = reader.node
    if not is_op(node, "MatMul", "Gemm") or reader.index != 1:
        return False
    bias = optional(node, 2)
    return (
        scheme.format in TARGETS[config.target].integer_matmul
        and scheme.block_size in _FUSED_BLOCK_SIZES
        and editor.fact(node.inputs[1]).dtype == ir.DataType.FLOAT
        and not editor.fact(node.inputs[0]).computable
        and attribute(node, "alpha", 1) == 1
        and not attribute(node, "transA")
        and (bias is None or attribute(node, "beta", 1) == 1)
        and (bias is None or editor.fact(bias).shape == (reader.layout.rows,))
    )


def _compress(plan: Plan, editor: Editor) -> TensorReport:
    name, tensor, values = plan.value.name or "", plan.tensor, plan.tensor.numpy()
    low, high = value_range(values)
    if reason := unfit_by_range(low, high) or not_learned(values, low, high):
        raise NotAWeight(reason)
    matrix = plan.layout.matrix(values)
    matrix = np.ascontiguousarray(matrix.T if plan.by_columns else matrix)
    rounded = plan.scheme.round(matrix, *((1, 0) if plan.by_columns else (0, 1)))
    encoder = Encoder(plan, rounded, editor)
    if encoder.nbytes >= tensor.nbytes:
        raise NotAWeight("its codes and scales would be no smaller")
    _, error = recover(matrix, rounded)
    if not math.isfinite(error):
        raise NotAWeight(f"would overflow {values.dtype.name}")
    # A runtime fuses a product only with codes of the product's own graph.
    alone = plan.product.node if plan.product and plan.by_columns else None
    encoder.write(alone or plan.value.producer() or next(iter(home_of(plan.value))))
    return plan.scheme.report(name, tensor.nbytes, encoder.nbytes, error)
