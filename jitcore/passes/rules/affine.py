"""A scale and a shift per channel, folded into the layer before them."""

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement
from jitcore.graph.nodes import Array, attribute, constant, exclusively_from, optional, reader_count
from jitcore.passes.rules.sets import FUSION


@FUSION.on("BatchNormalization")
def batch_norm_into_layer(node: ir.Node, g: Editor) -> Replacement:
    """gain * (x - mean) / sqrt(variance + epsilon) + bias is scale * x + shift."""
    layer = exclusively_from(node.inputs[0], "Conv")
    if layer is None or len(node.outputs) > 1 or attribute(node, "training_mode"):
        return None
    parts = [
        array.astype(np.float64) for array in map(constant, node.inputs[1:]) if array is not None
    ]
    if len(parts) != 4 or any(array.ndim != 1 for array in parts):
        return None
    gain, bias, mean, variance = parts
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", np.float32(1e-5)))
        return _scale_and_shift(layer, scale, bias - mean * scale, g)


def _scale_and_shift(layer: ir.Node, scale: Array, shift: Array, g: Editor) -> Replacement:
    weight, bias = layer.inputs[1], optional(layer, 2)
    weights, biases = constant(weight), np.zeros(()) if bias is None else constant(bias)
    if weight is None or weights is None or biases is None or reader_count(weight) > 1:
        return None
    scaled = (weights * scale.reshape(-1, *[1] * (weights.ndim - 1))).astype(weights.dtype)
    shifted = (biases * scale + shift).astype(weights.dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        return None
    return g.like(
        layer, layer.inputs[0], g.constant(scaled, weight), g.constant(shifted, bias)
    ).outputs
