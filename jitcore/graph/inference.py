"""Working out each value's Fact from the model's inputs and constants.

Annotations on inner values are often stale, so no shape is ever read from one.
"""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from jitcore.graph import dims
from jitcore.graph.contents import content_of
from jitcore.graph.dims import Dim
from jitcore.graph.evaluate import may_fold
from jitcore.graph.facts import MAX_CONTENT, Fact, fact_of_tensor
from jitcore.graph.nodes import (
    attribute,
    axis_name,
    constant,
    is_op,
    opset_ids,
    reads,
    subgraphs_of,
    tensor_of,
)
from jitcore.graph.operators import schema
from jitcore.graph.shapes import SHAPE_RULES, Call, element_type, output_shape


class Inference:
    """Facts for one model, computed on demand and kept until an edit outdates them."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._facts: dict[ir.Value, Fact] = {}

    def fact(self, value: ir.Value) -> Fact:
        pending = [value]  # a stack, as graphs are deeper than Python's recursion limit
        while value not in self._facts:
            current = pending[-1]
            node = current.producer()
            if current in self._facts:
                pending.pop()
            elif (tensor := tensor_of(current)) is not None:
                self._facts[current] = fact_of_tensor(tensor)
            elif node is None:
                self._facts[current] = self._of_input(current)
            elif missing := [item for item in _sources(node) if item not in self._facts]:
                pending += missing
            else:
                self._facts.update(zip(node.outputs, self._of_outputs(node), strict=True))
        return self._facts[value]

    def forget(self, value: ir.Value) -> None:
        """Drop the value's fact, and all that followed from it."""
        pending = [value]
        while pending:
            current = pending.pop()
            if self._facts.pop(current, None) is not None:
                pending += [output for node in current.consumers() for output in node.outputs]

    def before_replacing(self, old: ir.Value, new: ir.Value) -> None:
        """Call before the readers of `old` switch to `new`. Facts that still hold are kept."""
        if old not in self._facts:
            return
        if self._look_alike(old, new):
            del self._facts[old]
            return
        self.forget(old)
        if self.fact(new).dtype is None:
            self.forget(new)  # its type may now be known, from the annotation of `old`

    def _look_alike(self, a: ir.Value, b: ir.Value) -> bool:
        """Whether they agree in all that inference reads of an input."""
        if (traits := _traits(self.fact(a))) != _traits(self.fact(b)):
            return False
        ours, theirs = tensor_of(a), tensor_of(b)
        if ours is None or theirs is None:
            return ours is theirs
        if ours.size > MAX_CONTENT:
            return True
        return traits[0] != ir.DataType.STRING and bytes(ours.tobytes()) == bytes(theirs.tobytes())

    def _of_input(self, value: ir.Value) -> Fact:
        # A loop's carried values may change shape from one turn to the next.
        if value.graph is not self._model.graph or value.shape is None or not _dtype(value):
            return Fact(_dtype(value))
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim >= 0:
                shape.append(dim)
            elif name := axis_name(dim):
                shape.append(dims.symbol("named", name))
            else:
                shape.append(dims.symbol("axis", value, axis))
        return Fact(_dtype(value), tuple(shape))

    def _of_outputs(self, node: ir.Node) -> list[Fact]:
        call = Call(node, [None if value is None else self._facts[value] for value in node.inputs])
        if is_op(node, "If"):
            facts = self._of_branches(call)
        elif is_op(node, "Attention") and len(node.outputs) == 3 and call.has(4):
            facts = [_by_rule(call), _extended_cache(call, 1), _extended_cache(call, 2)]
        elif is_op(node, "Resize") and _stretches_to_sizes(call):
            facts = [Fact(call.fact(0).dtype, tuple(call.elements(3)))]
        elif not node.domain and node.op_type in SHAPE_RULES and len(node.outputs) == 1:
            facts = [_by_rule(call)]
        elif is_op(node, "Loop", "Scan"):
            # A Loop's body gives its condition first.
            results = subgraphs_of(node)[0].outputs[is_op(node, "Loop") :]
            types = dict(zip(node.outputs, map(_dtype, results), strict=False))
            facts = [Fact(types.get(value)) for value in node.outputs]
        elif is_op(node, "MaxPool"):
            pooled = _by_rule(call)
            facts = [pooled, Fact(ir.DataType.INT64, pooled.shape)]
        elif subgraphs_of(node):
            facts = [Fact()] * len(node.outputs)
        elif _onnx_may_be_wrong(call):
            (found,) = self._by_onnx(call)
            sizes = None if found.rank is None else tuple(map(call.unknown, range(found.rank)))
            facts = [Fact(found.dtype, sizes)]
        else:
            facts = self._by_onnx(call)
        computable = all(self._facts[value].computable for value in reads(node)) and may_fold(node)
        # Unlike its shape, an annotation's element type can be trusted: runtimes check it.
        return [
            Fact(fact.dtype or _dtype(value), fact.shape, fact.content, computable)
            for fact, value in zip(facts, node.outputs, strict=True)
        ]

    def _of_branches(self, call: Call) -> list[Fact]:
        facts = []
        results = zip(*(branch.outputs for branch in subgraphs_of(call.node)), strict=True)
        for index, pair in enumerate(results):
            a, b = (self._facts[value] for value in pair)
            if a.shape is None or b.shape is None or a.rank != b.rank:
                facts.append(Fact(a.dtype))
                continue
            sizes = enumerate(zip(a.shape, b.shape, strict=True))
            shape = tuple(m if m == n else call.unknown(axis, index) for axis, (m, n) in sizes)
            facts.append(Fact(a.dtype, shape))
        return facts

    def _by_onnx(self, call: Call) -> list[Fact]:
        node, opsets = call.node, self._model.opset_imports
        definition = schema(node.op_type, opsets.get(node.domain, 0), node.domain)
        nothing = [Fact()] * len(node.outputs)
        if definition is None or any(fact and fact.dtype is None for fact in call.inputs):
            return nothing
        tokens: dict[Dim, str] = {}  # symbolic dimensions cross into onnx as names
        types, data = {}, {}
        for value, fact in zip(node.inputs, call.inputs, strict=True):
            if value is None or not value.name or fact is None or fact.dtype is None:
                continue
            sizes = [
                dim if isinstance(dim, int) else tokens.setdefault(dim, f"#{len(tokens)}")
                for dim in fact.shape or ()
            ]
            shape = None if fact.shape is None else sizes
            types[value.name] = helper.make_tensor_type_proto(fact.dtype.value, shape)
            if (tensor := tensor_of(value)) is not None and tensor.size <= MAX_CONTENT:
                data[value.name] = ir.serde.serialize_tensor(tensor)
        imports = opset_ids(self._model)
        try:
            found = onnx.shape_inference.infer_node_outputs(
                definition, ir.serde.serialize_node(node), types, data, opset_imports=imports
            )
        except Exception:  # onnx's C++ errors share no narrower base
            return nothing
        symbols = {token: dim for dim, token in tokens.items()}
        return [
            _from_type(found.get(value.name or "", onnx.TypeProto()), symbols, call, index)
            for index, value in enumerate(node.outputs)
        ]


def _sources(node: ir.Node) -> Iterator[ir.Value]:
    yield from reads(node)
    if is_op(node, "If"):
        yield from (value for branch in subgraphs_of(node) for value in branch.outputs)


def _traits(fact: Fact) -> tuple[object, ...]:
    return fact.dtype, fact.shape, fact.elements, fact.computable


def _dtype(value: ir.Value) -> ir.DataType | None:
    return value.dtype or None if isinstance(value.type, ir.TensorType) else None


def _by_rule(call: Call) -> Fact:
    fact = Fact(element_type(call), output_shape(call))
    content = content_of(call.node, call.inputs, fact)
    return fact if content is None else Fact(fact.dtype, fact.shape, content)


def _stretches_to_sizes(call: Call) -> bool:
    policy = attribute(call.node, "keep_aspect_ratio_policy", "stretch")
    return (
        bool(call.fact(3).elements) and policy == "stretch" and "axes" not in call.node.attributes
    )


def _onnx_may_be_wrong(call: Call) -> bool:
    """Whether onnx may infer other sizes than onnxruntime computes."""
    node = call.node
    if is_op(node, "NonZero"):
        return call.fact(0).rank == 0
    if is_op(node, "ConvTranspose"):
        is_same = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
        return bool(is_same and any(attribute(node, "output_padding", ())))
    if not is_op(node, "Resize", "Upsample"):
        return False
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    given = (
        constant(node.inputs[min(2, len(node.inputs) - 1)]) if call.has(1) or call.has(2) else None
    )
    scales = np.array(attribute(node, "scales", ()) if given is None else given, np.float32)
    sizes = np.array(
        [size for size in call.fact(0).shape or () if isinstance(size, int)], np.float32
    )
    # 10 * 0.7 is 7 in onnxruntime's float32, and just under 7 in onnx's float64.
    narrow, wide = np.outer(sizes, scales), np.outer(sizes.astype(np.float64), scales)
    return not np.array_equal(np.floor(narrow), np.floor(wide))


def _extended_cache(call: Call, index: int) -> Fact:
    """Attention's present key or value: the past one, followed by the new."""
    new, past = call.fact(index), call.fact(index + 3).shape
    if new.shape is None or past is None or len(past) != 4 or len(new.shape) < 3:
        return Fact(new.dtype)
    return Fact(new.dtype, (*past[:2], past[2] + new.shape[-2], past[3]))


def _from_type(found: onnx.TypeProto, symbols: dict[str, Dim], call: Call, index: int) -> Fact:
    tensor = found.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Fact(dtype)
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols.get(dim.dim_param, call.unknown(axis, index))
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return Fact(dtype, shape)
