"""Replacing the shape arithmetic that exporters write, while dynamic axes stay dynamic."""

from collections.abc import Sequence

import onnx_ir as ir

from jitcore.graph.dims import Dim, fixed
from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import attribute, exclusively_from, operand, produced_by, tensor_of

FOLDING = RuleSet()

_MAX_STEPS = 32


def constant_target(
    source: Sequence[Dim] | None, result: Sequence[Dim], inferred: int | None = None
) -> list[int] | None:
    """A Reshape's shape in which 0 copies an axis and -1 stands for the one that is left.

    With both 0 and -1, the Reshape fails if a copied axis is empty. So then -1 is used only on the
    axis `inferred`, where the original Reshape had it too.
    """
    target = []
    for axis, size in enumerate(result):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if source and axis < len(source) and source[axis] == size else -1)
    unknown = [axis for axis, size in enumerate(target) if size == -1]
    if len(unknown) > 1 or (unknown and 0 in target and unknown != [inferred]):
        return None
    return target


def inferred_axis(reshape: ir.Node, g: Editor) -> int | None:
    elements = g.fact(reshape.inputs[1]).elements or []
    return elements.index(-1) if -1 in elements else None


@FOLDING.on("Reshape")
def reshape_to_constant_shape(node: ir.Node, g: Editor) -> Replacement:
    result = g.fact(node.outputs[0]).shape
    if result is None or tensor_of(node.inputs[1]) is not None:
        return None
    target = constant_target(g.fact(node.inputs[0]).shape, result, inferred_axis(node, g))
    if target is None:
        return None
    return g.like(node, node.inputs[0], g.integers(target), allowzero=None).outputs


@FOLDING.on("Expand")
def expand_to_constant_shape(node: ir.Node, g: Editor) -> Replacement:
    """A size that the input has already may be written as 1."""
    source, result = g.fact(node.inputs[0]).shape, g.fact(node.outputs[0]).shape
    if source is None or result is None or tensor_of(node.inputs[1]) is not None:
        return None
    padded = (1,) * (len(result) - len(source)) + source
    sizes = fixed([1 if old == new else new for old, new in zip(padded, result, strict=True)])
    return None if sizes is None else g.like(node, node.inputs[0], g.integers(sizes)).outputs


@FOLDING.on("Unsqueeze")
def gather_with_its_axis(node: ir.Node, g: Editor) -> Replacement:
    """Unsqueeze(v[i]) is v[[i]]."""
    gather = exclusively_from(node.inputs[0], "Gather")
    if not gather or g.fact(node.outputs[0]).shape != (1,) or g.fact(gather.inputs[0]).rank != 1:
        return None
    index = g.fact(gather.inputs[1]).integers
    return g.op("Gather", gather.inputs[0], g.integers(index)) if index else None


@FOLDING.on("Gather", "Slice")
def part_of_shape(node: ir.Node, g: Editor) -> Replacement:
    """Since opset 15, Shape can give a run of axes by itself."""
    shape, taken = exclusively_from(node.inputs[0], "Shape"), g.fact(node.outputs[0])
    if shape is None or g.opset < 15 or taken.rank != 1 or not taken.elements:
        return None
    sizes, count = list(g.fact(shape.inputs[0]).shape or ()), len(taken.elements)
    for start in range(len(sizes) - count + 1):
        if sizes[start : start + count] == taken.elements:
            return g.op("Shape", shape.inputs[0], start=start or None, end=start + count)
    return None


@FOLDING.on("Reshape", "Slice", "Transpose", "Gather", "Where", "Cast")
def shuffled_dimensions(node: ir.Node, g: Editor) -> Replacement:
    """A vector of dimensions that was only reordered, as for a Pad, becomes one Concat."""
    wanted = g.fact(node.outputs[0])
    if wanted.rank != 1 or wanted.elements is None or wanted.integers is not None:
        return None
    sources = _vectors_behind(node, g) if wanted.dtype == ir.DataType.INT64 else {}
    parts: list[ir.Value | list[int]] = []
    for element in wanted.elements:
        if not isinstance(element, int):
            if element not in sources:
                return None
            parts.append(sources[element])
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(element)
        else:
            parts.append([element])
    inputs = [g.integers(part) if isinstance(part, list) else part for part in parts]
    return inputs[0] if len(inputs) == 1 else g.op("Concat", *inputs, axis=0)


def _vectors_behind(node: ir.Node, g: Editor) -> dict[Dim, ir.Value]:
    """The one-element int64 vectors that a Concat joined, a few steps before the node."""
    sources: dict[Dim, ir.Value] = {}
    pending = [value for value in node.inputs if value is not None]
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        value = pending.pop()
        fact, maker = g.fact(value), value.producer()
        if fact.elements is None or fact.integers is not None:
            continue
        if fact.shape == (1,) and fact.dtype == ir.DataType.INT64:
            sources[fact.elements[0]] = value
        elif maker is not None:
            pending += [item for item in maker.inputs if item is not None]
    return sources


@FOLDING.on("CastLike")
def cast_like_known_type(node: ir.Node, g: Editor) -> Replacement:
    dtype = g.fact(node.inputs[1]).dtype
    return g.op("Cast", node.inputs[0], to=dtype, **node.attributes) if dtype else None


@FOLDING.on("SequenceAt")
def item_of_known_sequence(node: ir.Node, g: Editor) -> Replacement:
    maker = produced_by(node.inputs[0], "SequenceConstruct")
    match g.fact(node.inputs[1]).integers:
        case [index] if maker is not None and -len(maker.inputs) <= index < len(maker.inputs):
            return maker.inputs[index]
    return None


@FOLDING.on("SequenceAt")
def item_of_known_split(node: ir.Node, g: Editor) -> Replacement:
    split = produced_by(node.inputs[0], "SplitToSequence")
    index, shape = g.fact(node.inputs[1]).integers, g.fact(split.inputs[0] if split else None).shape
    if split is None or index is None or not shape or len(split.inputs) < 2:
        return None
    if not attribute(split, "keepdims", 1):
        return None  # with given sizes, ONNX ignores keepdims and onnxruntime does not
    axis, given = attribute(split, "axis", 0), g.fact(split.inputs[1])
    sizes, length = given.integers, shape[axis]
    if sizes and given.rank == 0 and sizes[0] > 0 and isinstance(length, int):
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    elif given.rank != 1:
        return None
    if not sizes or not -len(sizes) <= index[0] < len(sizes):
        return None
    start = sum(sizes[: index[0]])
    return g.op(
        "Slice", operand(split, 0), starts=[start], ends=[start + sizes[index[0]]], axes=[axis]
    )


@FOLDING.on("ConcatFromSequence")
def concat_of_known_sequence(node: ir.Node, g: Editor) -> Replacement:
    maker = exclusively_from(node.inputs[0], "SequenceConstruct")
    if maker is None or attribute(node, "new_axis"):
        return None
    return g.op("Concat", *maker.inputs, axis=attribute(node, "axis"))
