"""Scaled dot-product attention. The first rule builds the operator; the others fuse more in."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from jitcore.graph.dims import Shape
from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import (
    exclusively_from,
    operand,
    optional,
    produced_by,
    reader_count,
    tensor_of,
)
from jitcore.passes.rules.heads import SWAP_HEADS, size_of, unsplit
from jitcore.passes.rules.match import (
    axis_of,
    is_number,
    other_operand,
    permutation,
    scalar,
    scaled,
    transposed,
)

FUSION = RuleSet()

_LOWEST = np.finfo(np.float32).min
_MASKED = -1e18
"""Below this, fill + score rounds to fill: a Where with such a fill equals an additive mask."""
_MAX_STEPS = 6


@dataclass
class _Scores:
    """query @ key * scale + the sum of the masks."""

    query: ir.Value
    key: ir.Value
    """Still transposed."""
    scale: float
    masks: list[tuple[ir.Node, ir.Value]] = field(default_factory=list)
    """Each Add or Where, with its input that holds the scores."""


def _weights_source(value: ir.Value | None, g: Editor) -> ir.Node | None:
    """The Softmax, perhaps behind the guard that zeroes rows which are masked in full."""
    guard = exclusively_from(value, "Where")
    if guard is None:
        return exclusively_from(value, "Softmax")
    test, weights = exclusively_from(guard.inputs[0], "IsNaN"), operand(guard, 2)
    if test is None or test.inputs[0] is not weights or reader_count(weights) != 2:
        return None
    return produced_by(weights, "Softmax") if is_number(operand(guard, 1), 0, weights, g) else None


def _scores(value: ir.Value, g: Editor, steps: int = _MAX_STEPS) -> _Scores | None:
    node = exclusively_from(value, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None or not steps:
        return None
    if node.op_type == "MatMul":
        (query, a), (key, b) = (_unscaled(operand(node, index), g) for index in (0, 1))
        return _Scores(query, key, a * b)
    if factor := scaled(node, g):
        found = _scores(factor[0], g, steps - 1)
        if found is None or found.masks:
            return None
        return _Scores(found.query, found.key, found.scale * factor[1])
    if node.op_type == "Add":
        candidates = [operand(node, 0), operand(node, 1)]
    elif node.op_type == "Where":
        pairs = ((1, 2), (2, 1))
        candidates = [operand(node, a) for a, b in pairs if (scalar(node.inputs[b]) or 0) < _MASKED]
    else:
        return None
    for inner in candidates:
        found = _scores(inner, g, steps - 1)
        # A Where after another mask would replace that mask, not add to it.
        if found is not None and not (found.masks and node.op_type == "Where"):
            found.masks.append((node, inner))
            return found
    return None


def _unscaled(value: ir.Value, g: Editor) -> tuple[ir.Value, float]:
    return scaled(exclusively_from(value, "Mul", "Div"), g) or (value, 1.0)


def _mask_fits(node: ir.Node, inner: ir.Value, scores: Shape, g: Editor) -> bool:
    """Whether broadcasting with the mask leaves the scores' shape, but for the last axis."""
    for shape in (g.fact(value).shape for value in node.inputs if value is not inner):
        if shape is None or len(shape) > 4:
            return False
        pairs = zip(shape[-2::-1], scores[::-1], strict=False)
        if not all(size in (1, wanted) for size, wanted in pairs):
            return False
    return True


def _mask(found: _Scores, value: ir.Value, g: Editor) -> ir.Value | None:
    total = None
    for node, inner in found.masks:
        if node.op_type == "Add":
            term = other_operand(node, inner)
        else:
            choices = (np.float32(0) if item is inner else item for item in node.inputs[1:])
            term = g.op("Where", node.inputs[0], *choices)
        total = term if total is None else g.op("Add", total, term)
    if total is None:
        return None
    mask = _above_lowest(total, g)
    lengths = (g.fact(found.query).shape or ())[2], (g.fact(value).shape or ())[2]
    if (g.fact(mask).shape or ())[-2:] == lengths:
        return mask
    # onnxruntime broadcasts a mask over the batch and the heads only.
    sizes = g.op("Concat", size_of(found.query, 2, g), size_of(value, 2, g), axis=0)
    return g.op("Expand", mask, sizes)


def _above_lowest(mask: ir.Value, g: Editor) -> ir.Value:
    """onnxruntime zeroes a row that holds only the lowest float, where Softmax averages it."""
    raised, choice = np.nextafter(_LOWEST, np.float32(0)), produced_by(mask, "Where")
    numbers = list(map(scalar, choice.inputs[1:])) if choice else [None]
    if choice is None or None in numbers or max(g.fact(v).rank or 0 for v in choice.inputs[1:]) > 1:
        tensor = tensor_of(mask)
        if tensor is not None and not np.any(tensor.numpy() == _LOWEST):
            return mask
        return g.op("Where", g.op("Equal", mask, _LOWEST), raised, mask)
    if _LOWEST not in numbers:
        return mask
    return g.op(
        "Where", choice.inputs[0], *(raised if n == _LOWEST else np.float32(n) for n in numbers)
    )


@FUSION.on("MatMul")
def attention(node: ir.Node, g: Editor) -> Replacement:
    softmax, value = _weights_source(node.inputs[0], g), operand(node, 1)
    # float16 has no fill below _MASKED, and the operator rounds it differently.
    if softmax is None or g.fact(value).dtype != ir.DataType.FLOAT:
        return None
    found = _scores(operand(softmax, 0), g)
    if found is None or axis_of(softmax, g, -1 if g.opset >= 13 else 1) != 3 or found.scale <= 0:
        return None
    shapes = [g.fact(item).shape or () for item in (found.query, found.key, value)]
    if any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes):
        return None
    if shapes[1][3] == 1 != shapes[2][2]:
        return None  # one key, whose score only the mask broadcasts to the number of values
    if not all(_mask_fits(mask, inner, shapes[0][:3], g) for mask, inner in found.masks):
        return None
    if not g.offers("Attention", 23):
        return None
    key = transposed(found.key, [0, 1, 3, 2], g)
    return g.op(
        "Attention", found.query, key, value, _mask(found, value, g), scale=float(found.scale)
    )


def _unrepeated(value: ir.Value | None, g: Editor) -> ir.Value | None:
    """x, if the value holds each of its heads several times in a row."""
    merge = produced_by(value, "Reshape")
    repeat = merge and produced_by(merge.inputs[0], "Expand")
    widen = repeat and produced_by(repeat.inputs[0], "Unsqueeze", "Reshape")
    if not merge or not repeat or not widen:
        return None
    shapes = [
        g.fact(item).shape for item in (widen.inputs[0], *widen.outputs, *repeat.outputs, value)
    ]
    match shapes:
        case [(b, int(h), s, d), narrow, (_, _, int(times), _, _) as wide, merged]:
            expected = (b, h, 1, s, d), (b, h, times, s, d), (b, h * times, s, d)
            return widen.inputs[0] if (narrow, wide, merged) == expected else None
    return None


def _is_basic(node: ir.Node, g: Editor) -> bool:
    """Whether an Attention has 4-D inputs, no cache and one output."""
    return len(node.inputs) <= 4 and len(node.outputs) == 1 and g.fact(node.inputs[0]).rank == 4


@FUSION.on("Attention")
def grouped_heads(node: ir.Node, g: Editor) -> Replacement:
    key, value = _unrepeated(node.inputs[1], g), _unrepeated(node.inputs[2], g)
    if key is None or value is None or not _is_basic(node, g):
        return None
    if (g.fact(key).shape or ())[1] != (g.fact(value).shape or ())[1]:
        return None
    return g.like(node, node.inputs[0], key, value, *node.inputs[3:], kv_num_heads=None).outputs


@FUSION.on("Attention")
def key_value_cache(node: ir.Node, g: Editor) -> Replacement:
    """Concat(past, new) becomes the cache inputs. Not with is_causal or a window: they shift."""
    joins = [join for value in node.inputs[1:3] if (join := produced_by(value, "Concat"))]
    if len(set(joins)) != 2 or not _is_basic(node, g) or node.attributes.keys() - {"scale"}:
        return None
    for join in joins:
        is_cache = len(join.inputs) == 2 and axis_of(join, g) == 2 and join.graph is node.graph
        if not is_cache or len(join.outputs[0].uses()) != 1:
            return None
    (past_key, key), (past_value, value) = (join.inputs for join in joins)
    lengths = [(g.fact(item).shape or ())[2:3] for item in (key, value)]
    if not lengths[0] or lengths[0] != lengths[1] or not joins[0].outputs[0].is_graph_output():
        return None
    inputs = node.inputs[0], key, value, optional(node, 3), past_key, past_value
    fused = g.named_after(g.node("Attention", inputs, node.attributes, 3).outputs[0], node)
    for join, present in zip(joins, (fused.producer() or node).outputs[1:], strict=True):
        g.replace(join, present)
    return fused


@FUSION.on("Reshape")
def merged_heads(node: ir.Node, g: Editor) -> Replacement:
    """Attention also takes 3-D inputs, so the reshapes into heads and back are fused."""
    swap = exclusively_from(node.inputs[0], "Transpose")
    core = swap and exclusively_from(swap.inputs[0], "Attention")
    if not swap or not core or permutation(swap, g) != SWAP_HEADS or len(core.outputs) > 3:
        return None
    parts = [part for value in core.inputs[:3] if (part := unsplit(value, g))]
    shape = g.fact(swap.outputs[0]).shape
    if len(parts) != 3 or shape is None or operand(swap, 0) is not core.outputs[0]:
        return None
    merged, result = (*shape[:2], shape[2] * shape[3]), g.fact(node.outputs[0]).shape
    if result is None or result[-1:] != merged[-1:] or len(result) not in (2, 3):
        return None
    if len(result) == 3 and result != merged:
        return None
    g.build_before(core)  # what reads the cache may come before the Reshape
    heads = {"q_num_heads": parts[0][1], "kv_num_heads": parts[1][1]}
    fused = g.like(core, *(x for x, _ in parts), *core.inputs[3:], **heads)
    g.replace(core, [None, *fused.outputs[1:]])
    g.build_before(node)
    return fused.outputs[0] if result == merged else g.op("Flatten", fused.outputs[0], axis=2)
