"""Raising a model's opset in place.

onnx's own converter needs the model as one protobuf, and loses functions and metadata.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir
from onnx import helper

from jitcore.findings import Finding
from jitcore.findings.graph import OpsetObstacle
from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, Rule
from jitcore.graph.inlining import can_inline, inline_functions
from jitcore.graph.nodes import (
    attribute,
    bodies_of,
    constant,
    operand,
    optional,
    reader_count,
    walk,
)
from jitcore.graph.operators import OLDEST_OPSET, REDUCTIONS, SOFTMAXES

_ADAPTERS: dict[str, list[tuple[int, Rule]]] = defaultdict(list)
"""For each operator whose form or meaning changed: the opsets that changed it, and its adapter."""

# Experimental operators, which onnx has forgotten and onnxruntime runs up to opset 9.
_WITHDRAWN = (
    "Affine",
    "Crop",
    "DynamicSlice",
    "ImageScaler",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
)
_COORDINATES = "coordinate_transformation_mode"


def obstacle(editor: Editor, opset: int) -> Finding | None:
    """Why the model cannot be raised to `opset`, or None if it can."""
    model, old = editor.model, editor.opset
    if old >= opset:
        return None
    if 0 < old < OLDEST_OPSET:
        return OpsetObstacle.TOO_OLD(opset=old, oldest=OLDEST_OPSET)
    if model.functions and not can_inline(model):
        return OpsetObstacle.LARGE_FUNCTIONS()
    for node in _standard_nodes(model):
        if _is_redefined(node, old, opset):
            return OpsetObstacle.REDEFINED(op_type=node.op_type, opset=opset)
        if node.op_type in _WITHDRAWN and old < 10 <= opset:
            return OpsetObstacle.WITHDRAWN(op_type=node.op_type, opset=10)
    return runtime_gap(editor, opset)


def runtime_gap(editor: Editor, opset: int) -> Finding | None:
    """Why the target would no longer run the model if it were raised to `opset`."""
    target = editor.target.as_of(editor.runtime.version)  # the result is verified in that version
    for op_type in sorted({node.op_type for node in _standard_nodes(editor.model)}):
        if target.runs(op_type, editor.opset) and not target.runs(op_type, opset):
            return OpsetObstacle.NO_KERNEL(op_type=op_type, opset=opset)
    return None


def _standard_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for body in bodies_of(model) for node in walk(body) if not node.domain)


def raise_opset(editor: Editor, opset: int) -> None:
    """Rewrite the model for `opset`, to which there must be no obstacle."""
    model, old = editor.model, editor.opset
    if old >= opset:
        return
    inline_functions(editor)
    model.opset_imports[""] = opset
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
    # In running order, so that an adapter only ever asks about nodes that are up to date.
    for node in list(walk(model.graph)):
        due = [adapt for since, adapt in _ADAPTERS.get(node.op_type, ()) if old < since <= opset]
        if not due or node.domain or node.graph is None:
            continue
        editor.move_to(node)
        if (result := due[0](node, editor)) is not None:
            editor.replace(node, result)
    editor.move_to(None)


def _is_redefined(node: ir.Node, old: int, new: int) -> bool:
    """Whether the node's meaning changed between the opsets in a way that no adapter makes up."""

    def crosses(op_type: str, version: int) -> bool:
        return node.op_type == op_type and old < version <= new

    has_more_outputs = any(map(reader_count, node.outputs[1:]))
    return bool(
        crosses("Scan", 9)
        or crosses("MeanVarianceNormalization", 9)
        or crosses("GroupNormalization", 21)
        or (crosses("BatchNormalization", 9) and attribute(node, "spatial", 1) != 1)
        or (crosses("BatchNormalization", 14) and len(node.outputs) > 1)
        or (crosses("Dropout", 10) and has_more_outputs)
        or (crosses("Resize", 11) and _old_nearest_mode(node) is None)
        or (crosses("Resize", 13) and "for_nn" in attribute(node, _COORDINATES, ""))
        or (
            crosses("AveragePool", 19)
            and attribute(node, "ceil_mode")
            and attribute(node, "count_include_pad")
        )
    )


def _changed_in(version: int, *op_types: str) -> Callable[[Rule], Rule]:
    def register(adapter: Rule) -> Rule:
        for op_type in op_types:
            _ADAPTERS[op_type].append((version, adapter))
        return adapter

    return register


@_changed_in(10, "Slice")
@_changed_in(13, "Squeeze", "Unsqueeze", "ReduceSum")
@_changed_in(18, *(REDUCTIONS - {"ReduceSum"}))
def _lists_become_inputs(node: ir.Node, g: Editor) -> Replacement:
    lists = {name: attribute(node, name) or None for name in ("starts", "ends", "axes")}
    return g.like(node, node.inputs[0], **lists).outputs


@_changed_in(9, "BatchNormalization")
def _batch_normalization(node: ir.Node, g: Editor) -> Replacement:
    return g.like(node, *node.inputs, spatial=None).outputs


@_changed_in(10, "TopK")
def _top_k(node: ir.Node, g: Editor) -> Replacement:
    return g.like(node, node.inputs[0], g.integers([attribute(node, "k")]), k=None).outputs


def _scalar_like(data: ir.Value, number: float | None, g: Editor) -> ir.Value | None:
    if number is None:
        return None
    dtype = g.fact(data).dtype
    with np.errstate(over="ignore"):
        scalar = g.constant(np.array(number).astype((dtype or ir.DataType.FLOAT).numpy()))
    return g.op("CastLike", scalar, data) if dtype is None and g.opset >= 15 else scalar


@_changed_in(11, "Clip")
def _clip(node: ir.Node, g: Editor) -> Replacement:
    x = operand(node, 0)
    return g.op("Clip", x, *(_scalar_like(x, attribute(node, end), g) for end in ("min", "max")))


@_changed_in(11, "Pad")
def _pad(node: ir.Node, g: Editor) -> Replacement:
    x = operand(node, 0)
    fill = _scalar_like(x, attribute(node, "value") or None, g)
    return g.op("Pad", x, g.integers(attribute(node, "pads")), fill, mode=attribute(node, "mode"))


@_changed_in(11, "Scatter")
def _scatter(node: ir.Node, g: Editor) -> Replacement:
    return g.op("ScatterElements", *node.inputs, **node.attributes)


def _old_nearest_mode(node: ir.Node) -> str | None:
    """Before opset 11, nearest rounds down where it enlarges and up where it shrinks."""
    if node.op_type == "Upsample" or attribute(node, "mode", "nearest") != "nearest":
        return "floor"
    scales = constant(optional(node, 1))
    if scales is None:
        return None
    return "floor" if np.all(scales >= 1) else "ceil" if np.all(scales <= 1) else None


@_changed_in(9, "Upsample")
@_changed_in(10, "Upsample")
@_changed_in(11, "Resize")
def _resize(node: ir.Node, g: Editor) -> Replacement:
    x, mode = node.inputs[0], attribute(node, "mode", "nearest").replace("bilinear", "linear")
    scales = optional(node, 1) or g.constant(np.array(attribute(node, "scales"), np.float32))
    if g.opset < 11:
        return g.op("Upsample" if g.opset == 9 else "Resize", x, scales, mode=mode)
    region = np.zeros(0, np.float32) if g.opset < 13 else None
    options = {_COORDINATES: "asymmetric", "nearest_mode": _old_nearest_mode(node)}
    return g.op("Resize", x, region, scales, mode=mode, **options)


@_changed_in(12, "Dropout")
def _dropout(node: ir.Node, g: Editor) -> Replacement:
    return g.like(node, node.inputs[0], ratio=None).outputs  # these opsets never train


@_changed_in(13, *SOFTMAXES)
def _softmax(node: ir.Node, g: Editor) -> Replacement:
    """The old form works on all the axes from `axis` on, flattened into one."""
    x, axis = node.inputs[0], attribute(node, "axis", 1)
    if axis == -1 or g.fact(x).rank == axis + 1:
        return g.like(node, x, axis=-1).outputs
    flat = g.like(node, g.op("Flatten", x, axis=axis), axis=-1).outputs[0]
    return g.op("Reshape", flat, g.op("Shape", x), allowzero=1 if g.opset >= 14 else None)


@_changed_in(13, "Split")
@_changed_in(18, "Split")
def _split(node: ir.Node, g: Editor) -> Replacement:
    sizes = optional(node, 1) or attribute(node, "split") or None
    if isinstance(sizes, ir.Value):
        return None
    count = len(node.outputs) if sizes is None and g.opset >= 18 else None
    return g.like(node, node.inputs[0], split=sizes, num_outputs=count).outputs


@_changed_in(16, "RoiAlign")
def _roi_align(node: ir.Node, g: Editor) -> Replacement:
    return g.like(node, *node.inputs, **{_COORDINATES: "output_half_pixel"}).outputs


@_changed_in(20, "GridSample")
def _grid_sample(node: ir.Node, g: Editor) -> Replacement:
    mode = attribute(node, "mode", "linear").removeprefix("bi")
    return g.like(node, *node.inputs, mode=mode).outputs


@_changed_in(20, "DFT")
def _dft(node: ir.Node, g: Editor) -> Replacement:
    axis = np.int64(attribute(node, "axis", 1))
    return g.like(node, node.inputs[0], optional(node, 1), axis, axis=None).outputs
