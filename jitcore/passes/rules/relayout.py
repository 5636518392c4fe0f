"""Each operator that can work in any order of axes, and how to rebuild it in another order.

`perm` is the new order: axis i of the rebuilt tensors is axis perm[i] of the old ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.nodes import attribute, constant, is_op, only_reader, optional, tensor_of
from jitcore.graph.operators import BROADCASTING, REDUCTIONS, SOFTMAXES, UNARY
from jitcore.passes.rules.match import integers
from jitcore.passes.rules.padding import spread_pads

_ONE_OPERAND = (UNARY - {"Identity"}) | {"Cast", "Clip", "IsInf", "IsNaN"}
_AXIS_DEFAULTS = {"Concat": 0, "Split": 0, "ArgMax": 0, "ArgMin": 0, **dict.fromkeys(SOFTMAXES, -1)}
_MOVABLE = {*BROADCASTING, *_ONE_OPERAND, *_AXIS_DEFAULTS, *REDUCTIONS}
_MOVABLE |= {"Pad", "Resize", "Slice", "Tile"}


def data_inputs(node: ir.Node, g: Editor) -> range:
    """The inputs that change their layout with the node. Empty if it cannot change."""
    # The operator is checked first: inferring a fact far downstream costs anew after each edit.
    if node.domain or node.op_type not in _MOVABLE or (rank := g.fact(node.inputs[0]).rank) is None:
        return range(0)
    if node.op_type in BROADCASTING or node.op_type == "Concat":
        facts, rank = [g.fact(value) for value in node.inputs], g.fact(node.outputs[0]).rank
        can_follow = all(
            fact.rank == rank
            or tensor_of(value) is not None
            or set(fact.shape or [0]) == {1}
            or fact.rank == 0
            for fact, value in zip(facts, node.inputs, strict=True)
        )
        return range(len(node.inputs) if rank and can_follow else 0)
    if node.op_type in _ONE_OPERAND:
        return range(1)
    return range(_settings(node, list(range(rank)), g) is not None and not _normalizes(node))


def _normalizes(node: ir.Node) -> bool:
    """Whether it is the mean of a normalization, which runtimes fuse only over the last axes."""
    if not is_op(node, "ReduceMean"):
        return False
    readers = node.outputs[0].consumers()
    after = only_reader(readers[0].outputs[0]) if len(readers) == 1 else None
    return is_op(after, "Sqrt") or any(is_op(reader, "Sub") for reader in readers)


def removed_axes(node: ir.Node, g: Editor) -> list[int]:
    """The axes that a reduction drops from its output."""
    if not is_op(node, *REDUCTIONS, "ArgMax", "ArgMin") or attribute(node, "keepdims", 1):
        return []
    rank = g.fact(node.inputs[0]).rank or 1
    axes = integers(node, 1, "axes", g) or [attribute(node, "axis", 0)]
    return [axis % rank for axis in axes]


def _settings(node: ir.Node, perm: Sequence[int], g: Editor) -> dict[str, Any] | None:
    """The attributes and lists of a node that names axes, in the new order."""
    op, rank = node.op_type, len(perm)

    def moved(axes: Sequence[int]) -> list[int]:
        return [perm.index(axis % rank) for axis in axes]

    if not rank or (op in SOFTMAXES and g.opset < 13):
        return None
    if op in _AXIS_DEFAULTS:
        return {"axis": moved([attribute(node, "axis", _AXIS_DEFAULTS[op])])[0]}
    if op in REDUCTIONS and (axes := integers(node, 1, "axes", g)):
        return {"axes": moved(axes)}
    if op == "Slice" and (axes := integers(node, 3, "axes", g)) is not None:
        starts = integers(node, 1, "starts", g)
        return {"axes": moved(axes or range(len(starts or ())))} if axes or starts else None
    if op == "Pad" and (pads := spread_pads(node, rank, g)) is not None:
        return {"pads": [pads[axis + half] for half in (0, rank) for axis in perm]}
    if op == "Tile" and (repeats := integers(node, 1, "repeats", g)):
        return {"repeats": [repeats[axis] for axis in perm]}
    if op == "Resize" and g.opset >= 11 and "axes" not in node.attributes:
        return {} if _resizes_any_layout(node) else None
    return None


def _resizes_any_layout(node: ir.Node) -> bool:
    """Runtimes interpolate only along certain axes, but mode "nearest" works along any."""
    lists = [value for value in node.inputs[1:] if value is not None]
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    return is_nearest and not crops and all(tensor_of(value) is not None for value in lists)


def rebuild(node: ir.Node, data: Sequence[ir.Value], perm: Sequence[int], g: Editor) -> ir.Node:
    """The node on `data`, its data inputs in the new order."""
    rest: list[Any] = list(node.inputs[len(data) :])
    settings = _settings(node, perm, g) or {}
    if node.op_type == "Resize":
        lists = map(constant, rest)
        rest = [
            v if a is None or a.size != len(perm) else a[list(perm)]
            for v, a in zip(rest, lists, strict=True)
        ]
    elif node.op_type == "Slice" and rest and g.fact(rest[0]).dtype == ir.DataType.INT32:
        rest[2:3] = [np.array(settings.pop("axes"), np.int32)]  # all lists have one type
    elif node.op_type == "Pad":
        rest = [None, optional(node, 2)]
    return g.like(node, *data, *rest, **settings)
