"""A scale and a shift per channel, folded into the layer beside them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import (
    Array,
    attribute,
    constant,
    exclusively_from,
    is_op,
    node_bytes,
    operand,
    optional,
    reader_count,
    tensor_of,
)
from jitcore.graph.operators import VIEWS
from jitcore.passes.rules.activations import ends_activation
from jitcore.passes.rules.match import FLOATS, either_order, scaled

FUSION = RuleSet()

_LAYERS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")
_MAX_MOVERS = 4


@dataclass(frozen=True)
class _Layer:
    """A linear layer with a constant weight at input 1. MatMul's bias is the Add after it."""

    node: ir.Node
    weight: ir.Value
    bias: ir.Value | None
    rank: int
    """Of the output, or 1 where that is not known."""
    channels: int
    channel_axis: int


def _layer_of(node: ir.Node, g: Editor, bias: ir.Value | None = None) -> _Layer | None:
    weight, bias = operand(node, 1), bias or optional(node, 2)
    tensor, rank = tensor_of(weight), g.fact(node.outputs[0]).rank
    if tensor is None or tensor.dtype not in FLOATS or (bias and tensor_of(bias) is None):
        return None
    shape = tensor.shape.numpy()
    match node.op_type:
        case "Conv":
            return _Layer(node, weight, bias, len(shape), shape[0], 1)
        case "ConvTranspose":
            return _Layer(node, weight, bias, len(shape), shape[1] * attribute(node, "group", 1), 1)
        case "Gemm":
            return _Layer(node, weight, bias, 2, shape[1 - attribute(node, "transB", 0)], 1)
        case "MatMul" if len(shape) == 2:
            return _Layer(node, weight, bias, rank or 1, shape[1], (rank or 1) - 1)
        case "BatchNormalization" if rank and rank > 1 and _is_inference(node) and len(shape) == 1:
            # Its parameters may have a narrower type than its input.
            is_as_wide = tensor.dtype == g.fact(node.inputs[0]).dtype
            return _Layer(node, weight, bias, rank, shape[0], 1) if is_as_wide else None
    return None


def _layer_before(value: ir.Value | None, g: Editor) -> _Layer | None:
    if node := exclusively_from(value, *_LAYERS):
        return _layer_of(node, g)
    for product, bias in either_order(exclusively_from(value, "Add")):
        node = exclusively_from(product, "MatMul")
        layer = node and _layer_of(node, g, bias)
        if layer and _per_channel(bias, layer) is not None:
            return layer
    return None


def _is_inference(norm: ir.Node) -> bool:
    return len(norm.outputs) == 1 and not attribute(norm, "training_mode")


def _per_channel(value: ir.Value, layer: _Layer) -> Array | None:
    """A constant as one number for each channel, if that is how it broadcasts with the output."""
    tensor = tensor_of(value)
    if tensor is None or len(tensor.shape) > layer.rank or tensor.size not in (1, layer.channels):
        return None
    shape = (1,) * (layer.rank - len(tensor.shape)) + tuple(tensor.shape.numpy())
    if tensor.size != shape[layer.channel_axis]:
        return None
    return tensor.numpy().astype(np.float64).reshape(-1)


def _rounded(exact: Array, like: Array) -> Array | None:
    """`exact` in the type of `like`, unless that overflows or loses small values."""
    with np.errstate(all="ignore"):
        rounded, limits = exact.astype(like.dtype), np.finfo(like.dtype)
        if not np.isfinite(rounded).all():
            return None
        subnormal = np.abs(exact) < limits.tiny
        if subnormal.any() and np.abs(exact).max() < limits.tiny / np.sqrt(limits.eps):
            return None if exact.any() else rounded
    return rounded


def _product(weights: Array, factors: Array) -> Array | None:
    """`_rounded(weights * factors)`, without a float64 copy unless every product is near zero."""
    rounded, limits = np.empty(weights.shape, weights.dtype), np.finfo(weights.dtype)
    np.multiply(weights, factors, out=rounded, dtype=np.float64, casting="same_kind")
    largest = np.maximum(rounded.max(initial=0), -rounded.min(initial=0))
    if not np.isfinite(largest):
        return None
    if largest > limits.tiny / limits.eps:
        return rounded
    return _rounded(weights.astype(np.float64) * factors, weights)


def _scale_channels(layer: _Layer, weights: Array, scale: Array) -> Array | None:
    node = layer.node
    if scale.size == 1 or node.op_type == "MatMul":
        return _product(weights, scale)
    if node.op_type == "ConvTranspose":
        groups = attribute(node, "group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        product = _product(grouped, scale.reshape(groups, 1, -1, 1))
        return None if product is None else product.reshape(weights.shape)
    if node.op_type == "Gemm" and not attribute(node, "transB"):
        return _product(weights, scale)
    return _product(weights, scale.reshape(-1, *[1] * (weights.ndim - 1)))


def _rebuilt(
    layer: _Layer,
    x: ir.Value | None,
    gain: Array,
    scale: Array,
    shift: Array,
    freed: int,
    g: Editor,
) -> ir.Value | None:
    """The layer on `x`, with its weight times `gain` and its bias times `scale` plus `shift`.

    `freed` is the bytes that the rewrite removes. None if the file would grow, or a value overflow.
    """
    node, weight, bias = layer.node, layer.weight, layer.bias
    weights, biases = constant(weight), constant(bias)
    if weights is None or (is_op(node, "MatMul") and bias is None and shift.any()):
        return None
    added, changes = 0, {}
    new_weights = new_biases = None
    if np.any(gain != 1):
        added += weights.nbytes if reader_count(weight) > 1 else 0
        if added > max(g.spare_bytes, 0) + freed:
            return None
        with np.errstate(all="ignore"):
            if (new_weights := _scale_channels(layer, weights, gain)) is None:
                return None
    if shift.any() or (biases is not None and np.any(scale != 1)):
        old = 0 if biases is None else biases.astype(np.float64) * attribute(node, "beta", 1)
        with np.errstate(all="ignore"):
            exact = old * scale + shift + np.zeros(layer.channels)
        if (new_biases := _rounded(exact, weights)) is None:
            return None
        is_own = bias is not None and reader_count(bias) == 1
        added += new_biases.nbytes - (biases.nbytes if is_own and biases is not None else 0)
        changes = {"beta": None}
    if not g.affords(added - freed):
        return None
    weight = weight if new_weights is None else g.constant(new_weights, weight)
    bias = bias if new_biases is None else g.constant(new_biases, bias)
    if not is_op(node, "MatMul"):
        return g.like(node, x, weight, bias, *node.inputs[3:], **changes).outputs[0]
    product = g.like(node, x, weight).outputs[0]
    return product if bias is None else g.op("Add", product, bias)


def _absorb(node: ir.Node, layer: _Layer, scale: Array, shift: Array, g: Editor) -> ir.Value | None:
    """The layer, followed by `node`, which computes scale * y + shift."""
    own = (tensor_of(value) for value in node.inputs if value and reader_count(value) == 1)
    freed = node_bytes(node) + sum(tensor.nbytes for tensor in own if tensor is not None)
    return _rebuilt(layer, layer.node.inputs[0], scale, scale, shift, freed, g)


@FUSION.on("BatchNormalization")
def batch_norm_into_layer(node: ir.Node, g: Editor) -> Replacement:
    """gain * (x - mean) / sqrt(variance + epsilon) + bias is scale * x + shift."""
    layer = _layer_before(node.inputs[0], g)
    if layer is None or not _is_inference(node) or layer.channel_axis != 1:
        return None
    parts = [part.astype(np.float64) for part in map(constant, node.inputs[1:]) if part is not None]
    if [part.shape for part in parts] != [(layer.channels,)] * 4:
        return None
    gain, bias, mean, variance = parts
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", np.float32(1e-5)))
        shift = bias - mean * scale
    if is_op(layer.node, "MatMul") and layer.bias is None:
        product = _absorb(node, layer, scale, np.zeros(1), g)
        shifts = _rounded(shift, np.zeros(0, (g.fact(layer.weight).dtype or FLOATS[0]).numpy()))
        return None if product is None or shifts is None else g.op("Add", product, shifts)
    return _absorb(node, layer, scale, shift, g)


@FUSION.on("Add", "Sub", "Mul", "Div")
def constant_into_layer(node: ir.Node, g: Editor) -> Replacement:
    for y, other in either_order(node)[: 1 if node.op_type == "Div" else 2]:
        layer = _layer_before(y, g) if tensor_of(other) is not None else None
        if layer is None or (numbers := _per_channel(other, layer)) is None:
            continue
        one, zero, sign = np.ones(1), np.zeros(1), 1 if y is node.inputs[0] else -1
        with np.errstate(all="ignore"):
            scale, shift = {
                "Add": (one, numbers),
                "Sub": (one * sign, -numbers * sign),
                "Mul": (numbers, zero),
                "Div": (1 / numbers, zero),
            }[node.op_type]
        return _absorb(node, layer, scale, shift, g)
    return None


@FUSION.on("Mul", "Div")
def factor_into_earlier_layer(node: ir.Node, g: Editor) -> Replacement:
    """A factor after reshapes and transposes, as on an attention's queries, joins the weight."""
    found = scaled(node, g)
    if found is None:
        return None
    value, movers = found[0], list[ir.Node]()
    while len(movers) < _MAX_MOVERS and (mover := exclusively_from(value, *VIEWS, "Transpose")):
        movers.append(mover)
        value = operand(mover, 0)
    layer = _layer_before(value, g) if movers else None
    result = _absorb(node, layer, np.array([found[1]]), np.zeros(1), g) if layer else None
    for mover in reversed(movers) if result else ():
        result = g.like(mover, result, *mover.inputs[1:]).outputs[0]
    return result


@FUSION.on("Conv", "ConvTranspose", "Gemm", "MatMul")
def factor_into_later_layer(node: ir.Node, g: Editor) -> Replacement:
    before = exclusively_from(node.inputs[0], "Mul", "Div")
    found = scaled(before, g)
    layer = found and _layer_of(node, g)
    if before is None or found is None or not layer or ends_activation(before, g):
        return None
    gain = np.array([found[1]])
    return _rebuilt(layer, found[0], gain, np.ones(1), np.zeros(1), node_bytes(before), g)
