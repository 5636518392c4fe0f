"""Merging Transposes, and moving them through the graph until they cancel.

A region is a connected set of nodes that can work in any order of axes, such as all that lies
between the convolutions of a converted TensorFlow model. It changes its order as a whole, and only
if that leaves fewer Transposes, moving no more data, at its border.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import graphs_in, is_op, operand, produced_by, reader_count, tensor_of
from jitcore.passes.rules.match import permutation, transposed
from jitcore.passes.rules.relayout import data_inputs, rebuild, removed_axes

LAYOUT = RuleSet()

_TYPICAL_AXIS = 32
"""Stands for a dynamic axis where amounts of data are compared."""
_MAX_ORDERS = 4

Perm = tuple[int, ...]


@LAYOUT.on("Transpose")
def identity_transpose(node: ir.Node, g: Editor) -> Replacement:
    """Every axis stays, or only axes of 1 trade places."""
    perm, shape = permutation(node, g), g.fact(node.inputs[0]).shape or ()
    if perm is None:
        return None
    moved = [axis for place, axis in enumerate(perm) if axis != place]
    return node.inputs[0] if all(shape[axis : axis + 1] == (1,) for axis in moved) else None


@LAYOUT.on("Transpose")
def transpose_pair(node: ir.Node, g: Editor) -> Replacement:
    first, outer = produced_by(node.inputs[0], "Transpose"), permutation(node, g)
    inner = first and permutation(first, g)
    if not inner or not outer or len(inner) != len(outer):
        return None
    return transposed(operand(node, 0), outer, g)


@LAYOUT.sweep
def transposes_through_region(g: Editor) -> int:
    changed = 0
    for graph in list(graphs_in(g.model.graph)):
        order = {node: position for position, node in enumerate(graph)}
        visited: set[ir.Node] = set()
        for transpose in [node for node in order if is_op(node, "Transpose")]:
            if transpose.graph is None:
                continue
            for seed in (operand(transpose, 0).producer(), *transpose.outputs[0].consumers()):
                if seed in order and seed not in visited and seed.graph and data_inputs(seed, g):
                    region = _Region(seed, order, g)
                    visited.update(region.nodes)
                    changed += region.improve()
    g.move_to(None)
    return changed


def _inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class _Region:
    def __init__(self, seed: ir.Node, order: dict[ir.Node, int], g: Editor) -> None:
        self._g = g
        self._rank = self._rank_of(seed)
        self._data: dict[ir.Node, list[ir.Value]] = {}
        pending: list[ir.Node | None] = [seed]
        while pending:
            node = pending.pop()
            if node not in order or node in self._data:
                continue
            data = [operand(node, index) for index in data_inputs(node, g)]
            if data and self._rank_of(node) == self._rank:
                self._data[node] = data
                pending += [value.producer() for value in data if self._has_full_rank(value)]
                for output in filter(self._has_full_rank, node.outputs):
                    pending += output.consumers()
        self.nodes = sorted(self._data, key=order.__getitem__)
        self._inner_reads = Counter(value for data in self._data.values() for value in data)

    def _rank_of(self, node: ir.Node) -> int:
        ranks = (self._g.fact(value).rank or 0 for value in (*node.inputs[:1], *node.outputs[:1]))
        return max(ranks, default=0)

    def _has_full_rank(self, value: ir.Value) -> bool:
        return self._g.fact(value).rank == self._rank

    def _is_uniform(self, value: ir.Value) -> bool:
        """Whether it has one element, and so is the same in every order."""
        return set(self._g.fact(value).shape or ()) <= {1}

    def _entries(self) -> Iterator[ir.Value]:
        """The values that come in from outside and would have to be transposed."""
        for value in self._inner_reads:
            is_inner = value.producer() in self._data and self._has_full_rank(value)
            if not is_inner and not self._is_uniform(value):
                yield value

    def _exits(self) -> Iterator[tuple[ir.Value, list[ir.Node], bool]]:
        """Each value that leaves, the Transposes that read it, and whether anything else does."""
        for node in self.nodes:
            for value in node.outputs:
                inner = self._inner_reads[value] if self._has_full_rank(value) else 0
                if outside := reader_count(value) - inner:
                    transposes = [
                        reader
                        for reader in value.consumers()
                        if is_op(reader, "Transpose") and permutation(reader, self._g)
                    ]
                    yield value, transposes, outside > len(transposes)

    def _order_of(self, value: ir.Value, perm: Perm) -> Perm:
        """The new order of an output, from which a reduction may have dropped axes."""
        node = value.producer()
        dropped = removed_axes(node, self._g) if node else []
        kept = [axis for axis in perm if axis not in dropped]
        return tuple(sorted(kept).index(axis) for axis in kept)

    def improve(self) -> bool:
        """Try the orders that the Transposes at the border suggest, and take the best."""
        g, votes = self._g, Counter[Perm]()
        for value in self._entries():
            maker = produced_by(value, "Transpose")
            if maker is not None and (perm := permutation(maker, g)):
                votes[_inverse(perm)] += 1
        for _, transposes, _ in self._exits():
            votes.update(tuple(permutation(reader, g) or ()) for reader in transposes)
        orders = [perm for perm, _ in votes.most_common(_MAX_ORDERS) if len(perm) == self._rank]
        gains = {perm: self._gain(perm) for perm in orders}
        useful = [perm for perm, (count, amount) in gains.items() if count > 0 and amount >= 0]
        if useful:
            self._reorder(max(useful, key=gains.__getitem__))
        return bool(useful)

    def _gain(self, perm: Perm) -> tuple[int, int]:
        """How many Transposes the order saves, and how many elements that they move."""
        g, saved = self._g, Counter[ir.Value]()
        for value in self._entries():
            tensor, maker = tensor_of(value), produced_by(value, "Transpose")
            is_own = reader_count(value) == self._inner_reads[value]
            if tensor is not None:
                if not is_own and tensor.nbytes > max(g.spare_bytes, 0):
                    return 0, 0  # it would be stored twice
                continue
            undone = maker is not None and _inverse(permutation(maker, g) or ()) == perm
            saved[value] += (maker is not None and is_own) - (not undone)
        for value, transposes, has_others in self._exits():
            order = self._order_of(value, perm)
            if list(order) != sorted(order):
                cancelled = sum(
                    tuple(permutation(reader, g) or ()) == order for reader in transposes
                )
                saved[value] += cancelled - has_others
        return saved.total(), sum(count * self._elements(v) for v, count in saved.items())

    def _elements(self, value: ir.Value) -> int:
        shape = self._g.fact(value).shape or ()
        return math.prod(size if isinstance(size, int) else _TYPICAL_AXIS for size in shape)

    def _reorder(self, perm: Perm) -> None:
        """Each node is rebuilt between Transposes, which merge with their neighbours' at once."""
        g = self._g
        moved: dict[ir.Value, ir.Value] = {}
        after = [reader for _, transposes, _ in self._exits() for reader in transposes]
        for node in self.nodes:
            g.move_to(node)
            data = [operand(node, index) for index in range(len(self._data[node]))]
            for value in data:
                if value not in moved or moved[value].graph is None:
                    moved[value] = self._moved(value, perm)
            orders = [self._order_of(value, perm) for value in node.outputs]
            rebuilt = rebuild(node, [moved[value] for value in data], perm, g)
            results = zip(rebuilt.outputs, orders, strict=True)
            g.replace(node, [transposed(value, _inverse(order), g) for value, order in results])
        # Merge these now: the next region would count them as its own gain, and undo this one.
        for reader in after:
            if reader.graph is not None and (own := permutation(reader, g)):
                g.move_to(reader)
                g.replace(reader, transposed(operand(reader, 0), own, g))

    def _moved(self, value: ir.Value, perm: Perm) -> ir.Value:
        g, tensor = self._g, tensor_of(value)
        if self._is_uniform(value):
            return value
        if tensor is None:
            return transposed(value, perm, g)
        array = tensor.numpy()
        return g.constant(
            array.reshape((1,) * (self._rank - array.ndim) + array.shape).transpose(perm), value
        )
