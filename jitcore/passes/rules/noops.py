"""Nodes whose output is exactly their input."""

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement
from jitcore.graph.evaluate import is_deterministic
from jitcore.graph.nodes import reader_count
from jitcore.passes.rules.sets import DEAD_CODE


@DEAD_CODE.on("Identity")
def identity(node: ir.Node, g: Editor) -> Replacement:
    return node.inputs[0]


@DEAD_CODE.on("Dropout")
def inference_dropout(node: ir.Node, g: Editor) -> Replacement:
    mask_is_read = any(map(reader_count, node.outputs[1:]))
    return node.inputs[0] if is_deterministic(node) and not mask_is_read else None
