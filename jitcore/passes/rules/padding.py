"""A Pad folded into the window operator after it."""

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import attribute, exclusively_from, produced_by
from jitcore.passes.rules.match import integers, number_of

FUSION = RuleSet()


def spread_pads(pad: ir.Node, rank: int, g: Editor) -> list[int] | None:
    """A Pad's constant amounts for every axis: all that go before, then all that go after."""
    amounts, axes = integers(pad, 1, "pads", g), integers(pad, 3, "axes", g)
    if amounts is None or axes is None or len(amounts) != 2 * (len(axes) or rank):
        return None
    spread = [0] * 2 * rank
    for index, axis in enumerate(axes or range(rank)):
        spread[axis % rank], spread[axis % rank + rank] = amounts[index :: len(amounts) // 2]
    return spread


@FUSION.on("Conv", "AveragePool", "MaxPool")
def pad_into_window(node: ir.Node, g: Editor) -> Replacement:
    pad, rank = exclusively_from(node.inputs[0], "Pad"), g.fact(node.outputs[0]).rank
    if pad is None or rank is None or attribute(pad, "mode", "constant") != "constant":
        return None
    amounts, fill = spread_pads(pad, rank, g), number_of(pad, 2, "value", 0)
    if amounts is None or min(amounts) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return None
    own, mode = attribute(node, "pads", [0] * 2 * (rank - 2)), attribute(node, "auto_pad", "NOTSET")
    if mode != "NOTSET" and (mode != "VALID" or any(own)):
        return None
    pads = [a + b for a, b in zip(amounts[2:rank] + amounts[rank + 2 :], own, strict=True)]
    changes = {"pads": pads, "auto_pad": None}
    if node.op_type == "Conv":
        if fill != 0:
            return None
        return g.like(node, pad.inputs[0], *node.inputs[1:], **changes).outputs
    # Every window of a pool must hold an element of the input.
    reaches = all(
        a < size for a, size in zip(pads, 2 * list(attribute(node, "kernel_shape")), strict=True)
    )
    is_plain = not attribute(node, "ceil_mode") and set(attribute(node, "dilations", [1])) == {1}
    if not reaches or not is_plain or len(node.outputs) > 1:
        return None
    if node.op_type == "AveragePool":
        counts_pads = attribute(node, "count_include_pad") or not any(own)
        if fill != 0 or not counts_pads:
            return None
        return g.like(node, pad.inputs[0], **changes, count_include_pad=1).outputs
    fill_is_never_max = fill == -np.inf or (fill == 0 and produced_by(pad.inputs[0], "Relu"))
    return g.like(node, pad.inputs[0], **changes).outputs if fill_is_never_max else None
