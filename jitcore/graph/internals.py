"""The only uses of onnx_ir's private attributes, each where the public call is too slow.

tests/graph/test_internals.py fails, and names the attribute, when a release moves one.
"""

import onnx_ir as ir

_MANY_INPUTS = 64


def use_count(value: ir.Value) -> int:
    """`len(value.uses())`, whose copying takes quadratic time on a widely shared constant."""
    return len(value._uses)


def replace_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """`node.replace_input_with`, whose Python loop takes seconds on a Sum of thousands."""
    if len(node.inputs) < _MANY_INPUTS or node.device_configurations:
        node.replace_input_with(index, value)
        return
    inputs = list(node.inputs)
    old, inputs[index] = inputs[index], value
    node._inputs = tuple(inputs)
    if old is not None:
        old._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)
