"""A model's declarations: checking its nodes, fixing input shapes, dropping stale annotations."""

import operator
from collections.abc import Mapping, Sequence
from typing import cast

import onnx
import onnx_ir as ir

from jitcore.errors import InvalidModel, InvalidValue
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import axis_name, opset_of, optional, walk
from jitcore.graph.operators import NEWEST_OPSET, schema

_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single


def check_nodes(model: ir.Model) -> None:
    """Refuse a standard node that lacks what its operator needs, so that rules can rely on it."""
    opset = opset_of(model)
    for node in walk(model.graph):
        if not node.domain and opset <= NEWEST_OPSET and (fault := _fault_of(node, opset)):
            raise InvalidModel(
                f"The model is not valid ONNX: its {node.op_type} node {node.name!r} {fault}. "
                "Export it again."
            )


def _fault_of(node: ir.Node, opset: int) -> str | None:
    if not opset:
        return "comes from an operator set that the model does not import"
    definition = schema(node.op_type, opset)
    if definition is None:
        return None  # onnxruntime has operators of its own in this domain
    if not definition.min_input <= len(node.inputs) <= definition.max_input:
        return f"cannot have {len(node.inputs)} inputs in opset {opset}"
    if not definition.min_output <= len(node.outputs) <= definition.max_output:
        return f"cannot have {len(node.outputs)} outputs in opset {opset}"
    for index, formal in enumerate(definition.inputs):
        if formal.option == _REQUIRED and optional(node, index) is None:
            return f"lacks its input {formal.name}"
    for name, declared in definition.attributes.items():
        held = node.attributes.get(name)
        if held is None and declared.required:
            return f"lacks its attribute {name}"
        wanted = ir.AttributeType(operator.index(cast(int, declared.type)))
        if held is not None and held.type != wanted:
            return f"has an attribute {name} that is not of type {wanted.name}"
    return None


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give inputs these sizes. Other inputs' axes of the same name follow."""
    inputs = {value.name: value for value in model.graph.inputs}
    sizes: dict[str, int] = {}
    for name, dims in shapes.items():
        value = inputs.get(name)
        if value is None or not isinstance(value.type, ir.TensorType):
            known = ", ".join(map(repr, inputs))
            raise InvalidValue(f"The model has no tensor input {name!r}. Its inputs: {known}.")
        declared = dims if value.shape is None else value.shape
        if len(declared) != len(dims) or any(
            isinstance(old, int) and 0 <= old != new
            for old, new in zip(declared, dims, strict=True)
        ):
            raise InvalidValue(f"Input {name!r} is {declared}, which {list(dims)} does not fit.")
        for old, new in zip(declared, dims, strict=True):
            if (axis := axis_name(old)) and sizes.setdefault(axis, new) != new:
                raise InvalidValue(f"The axis {axis!r} cannot be both {sizes[axis]} and {new}.")
        value.shape = ir.Shape(dims)
    for value in model.graph.inputs:
        if value.shape is not None and any(axis_name(dim) in sizes for dim in value.shape):
            value.shape = ir.Shape(sizes.get(axis_name(dim) or "", dim) for dim in value.shape)


def declare_output_shapes(editor: Editor) -> None:
    """Write the sizes that are now certain on the outputs."""
    for value in editor.model.graph.outputs:
        known = editor.fact(value).shape
        if value.shape is not None and known is not None and len(known) == len(value.shape):
            pairs = zip(value.shape, known, strict=True)
            value.shape = ir.Shape(new if isinstance(new, int) else old for old, new in pairs)


def drop_stale_annotations(editor: Editor) -> int:
    """Remove and count inner shapes that the graph contradicts, which a runtime would believe."""
    dropped = 0
    for node in walk(editor.model.graph):
        for value in node.outputs:
            if value.shape is None or value.is_graph_output():
                continue
            known = editor.fact(value).shape
            if known is not None and (
                len(known) != len(value.shape)
                or any(
                    isinstance(declared, int) and declared != actual
                    for declared, actual in zip(value.shape, known, strict=True)
                )
            ):
                value.shape = None
                dropped += 1
    return dropped
