"""Taking tensors apart and joining them: Slice, Split, Concat, and a Gather of one index."""

import onnx_ir as ir

from jitcore.graph.arrays import slice_bounds
from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import exclusively_from, home_of, is_op, operand, produced_by, reader_count
from jitcore.passes.rules.match import axis_of, cuts_of, part_of, permutation

FUSION = RuleSet()

# Past this many, merging lists again and again would take quadratic time.
_MAX_PARTS = 64


@FUSION.on("Slice")
def slice_chain(node: ir.Node, g: Editor) -> Replacement:
    first = exclusively_from(node.inputs[0], "Slice")
    inner, outer = first and cuts_of(first, g), cuts_of(node, g)
    if first is None or not inner or not outer:
        return None
    shape, cuts = g.fact(first.inputs[0]).shape, inner | outer
    for axis in inner.keys() & outer.keys():
        if shape is None or not isinstance(size := shape[axis], int):
            return None
        taken = slice_bounds(size, *inner[axis])
        picked = slice_bounds(len(taken), *outer[axis])
        if not picked:
            return None
        start, last, step = taken[picked[0]], taken[picked[-1]], taken.step * picked.step
        if start == last:
            step = 1
        end = last + 1 if step > 0 else last - 1 if last else -size - 1
        cuts[axis] = (start, end, step)
    starts, ends, steps = map(list, zip(*cuts.values(), strict=True))
    lists = {"starts": starts, "ends": ends, "axes": list(cuts)}
    return g.op("Slice", first.inputs[0], **lists, steps=None if set(steps) == {1} else steps)


@FUSION.on("Slice")
def slices_to_split(node: ir.Node, g: Editor) -> Replacement:
    """Slices that together cover one axis, without overlap, are one Split."""
    own, x = part_of(node.outputs[0], g), operand(node, 0)
    if own is None or reader_count(x) > _MAX_PARTS or g.fact(x).computable:
        return None
    _, axis, _ = own
    parts: dict[int, tuple[ir.Node, int]] = {}
    for reader, index in x.uses():
        is_sibling = is_op(reader, "Slice") and index == 0 and reader.graph is home_of(node)
        part = part_of(reader.outputs[0], g) if is_sibling else None
        if part and part[1] == axis and part[2] and part[2].step == 1:
            parts.setdefault(part[2].start, (reader, len(part[2])))
    chain, start = [], 0
    while start in parts:
        chain.append(parts[start])
        start += parts[start][1]
    slices = [reader for reader, _ in chain]
    if len(chain) < 2 or node not in slices or start != (g.fact(x).shape or ())[axis]:
        return None
    split = g.node("Split", [x], {"axis": axis, "split": [size for _, size in chain]}, len(chain))
    g.hoist(split)
    for reader, output in zip(slices, split.outputs, strict=True):
        if reader is not node:
            g.replace(reader, output)
    return split.outputs[slices.index(node)]


@FUSION.on("Concat")
def concat_chain(node: ir.Node, g: Editor) -> Replacement:
    parts: list[ir.Value | None] = []
    for part in node.inputs:
        inner = exclusively_from(part, "Concat")
        merges = inner is not None and axis_of(inner, g) == axis_of(node, g) is not None
        parts += inner.inputs if inner is not None and merges else [part]
    return g.like(node, *parts).outputs if len(node.inputs) < len(parts) <= _MAX_PARTS else None


@FUSION.on("Concat")
def concat_of_all_parts(node: ir.Node, g: Editor) -> Replacement:
    whole, start = None, 0
    for value in node.inputs[:_MAX_PARTS]:
        part = part_of(value, g) if value is not None else None
        if part is None or part[0] is not (whole or part[0]) or part[1] != axis_of(node, g):
            return None
        whole, _, taken = part
        if taken != range(start, start + len(taken)):
            return None
        start += len(taken)
    is_whole = g.fact(whole).shape == g.fact(node.outputs[0]).shape
    return whole if is_whole and len(node.inputs) <= _MAX_PARTS else None


@FUSION.on("Split")
def split_of_concat(node: ir.Node, g: Editor) -> Replacement:
    concat = exclusively_from(node.inputs[0], "Concat")
    if concat is None or axis_of(concat, g) != axis_of(node, g):
        return None
    before, after = ([g.fact(v).shape for v in values] for values in (concat.inputs, node.outputs))
    return concat.inputs if before == after and None not in before else None


@FUSION.on("Gather")
def gather_of_transposed(node: ir.Node, g: Editor) -> Replacement:
    """A Transpose is not needed if it only moves the axis that the Gather drops."""
    transpose, axis = produced_by(node.inputs[0], "Transpose"), axis_of(node, g)
    perm = transpose and permutation(transpose, g)
    if not transpose or not perm or axis is None or g.fact(node.inputs[1]).rank != 0:
        return None
    kept = perm[:axis] + perm[axis + 1 :]
    # Picking along the last axis would copy element by element.
    if kept != sorted(kept) or perm[axis] == len(perm) - 1:
        return None
    return g.like(node, transpose.inputs[0], node.inputs[1], axis=perm[axis]).outputs


@FUSION.on("Gather")
def gather_of_unflattened(node: ir.Node, g: Editor) -> Replacement:
    """Row i of a last axis that was reshaped to [count, size] is a Slice of that axis.

    torch unpacks queries, keys and values this way.
    """
    reshape, index = produced_by(node.inputs[0], "Reshape"), g.fact(node.inputs[1])
    if reshape is None or index.rank != 0 or not index.integers:
        return None
    match g.fact(node.inputs[0]).shape:
        case (*leading, int(count), int(size)) if axis_of(node, g) == len(leading):
            is_unflattened = g.fact(reshape.inputs[0]).shape == (*leading, count * size)
            if is_unflattened and -count <= index.integers[0] < count:
                start = index.integers[0] % count * size
                lists = {"starts": [start], "ends": [start + size], "axes": [len(leading)]}
                return g.op("Slice", reshape.inputs[0], **lists)
    return None
