"""Choosing, for each constant of a graph, whether and in which encoding to compress it."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import suppress

import onnx_ir as ir

from jitcore.compress import activations
from jitcore.compress.encodings import Plan
from jitcore.compress.scheme import KEPT_FLOAT, Scheme, unfit_by_config
from jitcore.compress.weights import FLOATS, NotAWeight, Reader, readers_of
from jitcore.config import TARGETS, WEIGHT_FORMATS, Config
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import (
    attribute,
    defined_in,
    graphs_in,
    home_of,
    is_op,
    operand,
    optional,
    tensor_of,
)

REPLACEABLE = "also an input of the model, so that callers may replace it"

# The block sizes that onnxruntime's integer matrix kernels have.
_FUSED_BLOCK_SIZES = (None, 16, 32, 64, 128, 256)


class Planner:
    """Plans weights for a model that may be raised to `opset`, without reading their data."""

    def __init__(
        self, editor: Editor, config: Config, opset: int, grids: Collection[str] | None = None
    ) -> None:
        """`grids` names the values with a known range. None takes it that all will have one."""
        self._editor, self._config, self._opset, self._grids = editor, config, opset, grids
        self._has_cache = _has_key_value_cache(editor.model)

    def candidates(self) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
        """Every stored float tensor that is more than a scalar."""
        for graph in graphs_in(self._editor.model.graph):
            for value in defined_in(graph):
                tensor = value.const_value if value.is_graph_input() else tensor_of(value)
                if tensor is not None and tensor.dtype in FLOATS and tensor.size != 1:
                    yield value, tensor

    def plans(self) -> Iterator[Plan]:
        for value, tensor in self.candidates():
            with suppress(NotAWeight):
                yield self.plan(value, tensor)

    def needed_opset(self) -> int:
        return max((plan.opset for plan in self.plans()), default=0)

    def plan(self, value: ir.Value, tensor: ir.TensorProtocol) -> Plan:
        """Raises NotAWeight."""
        shape, config = tuple(tensor.shape.numpy()), self._config
        if value.is_graph_input():
            raise NotAWeight(REPLACEABLE)
        if reason := unfit_by_config([value.name], shape, config):
            raise NotAWeight(reason)
        readers = readers_of(value, shape)
        if reason := unfit_by_config([reader.node.name for reader in readers], shape, config):
            raise NotAWeight(reason)
        # Where readers disagree on the channels, a layer's view counts for more than a lookup's.
        layout = min(readers, key=lambda reader: reader.node.op_type == "Gather").layout
        if (wanted := Scheme.for_tensor(value.name, config)) is None:
            raise NotAWeight(KEPT_FLOAT)
        mode = wanted.activations if value.name in config.overrides else config.activations
        scheme = dataclasses.replace(wanted, activations=None)
        agreeing = [reader for reader in readers if reader.layout == layout and len(shape) == 2]
        lookups = tuple(reader for reader in agreeing if _is_row_lookup(reader, value))
        rest = [reader for reader in readers if reader not in lookups]
        inner = home_of(value) is not self._editor.model.graph
        plan = Plan(value, tensor, layout, scheme, tuple(readers), None, lookups, bool(rest), inner)
        if mode and len(rest) == 1 and self._takes_integers(rest[0], mode, bool(lookups)):
            integer = Scheme("int8", "channel", None, activations=mode)
            return dataclasses.replace(plan, scheme=integer, product=rest[0], others=False)
        # Two products on one weight are not fused, and would then dequantize it on every run.
        if len(rest) == 1 and rest[0] in agreeing and self._wants_integer_matmul(scheme):
            fused = dataclasses.replace(plan, product=rest[0], others=False)
            # A tied table is transposed at load. onnxruntime cannot do that to 2-bit codes, and
            # with a single scale it moves the Transpose instead, and then fuses nothing.
            is_stuck = lookups and (scheme.bits < 4 or scheme.granularity == "tensor")
            if not is_stuck and fused.opset <= self._opset and self._fuses(rest[0], scheme):
                return fused
        return plan

    def _takes_integers(self, reader: Reader, mode: str, is_looked_up: bool) -> bool:
        node = reader.node
        has_grid = mode != "static" or self._grids is None or operand(node, 0).name in self._grids
        if (
            not has_grid
            or self._opset < activations.OPSET
            or (is_looked_up and is_op(node, "Conv"))
        ):
            return False
        return activations.runs_faster(reader, mode, self._editor)

    def _wants_integer_matmul(self, scheme: Scheme) -> bool:
        """The int8 kernel wins on one token at a time, and on many it can lose to float."""
        if not WEIGHT_FORMATS[scheme.format].integer_matmul:
            return False
        if self._config.integer_matmul is not None:
            return self._config.integer_matmul
        gains = scheme.bits == 4 or (scheme.bits == 8 and self._has_cache)
        return gains and TARGETS[self._config.target].integer_matmul

    def _fuses(self, reader: Reader, scheme: Scheme) -> bool:
        """Whether onnxruntime turns DequantizeLinear and this reader into one integer kernel."""
        node, fact = reader.node, self._editor.fact
        if not is_op(node, "MatMul", "Gemm") or reader.index != 1:
            return False
        bias = optional(node, 2)
        return (
            scheme.block_size in _FUSED_BLOCK_SIZES
            and fact(node.inputs[1]).dtype == ir.DataType.FLOAT
            and not fact(node.inputs[0]).computable
            and attribute(node, "alpha", 1) == 1
            and not attribute(node, "transA")
            and (bias is None or attribute(node, "beta", 1) == 1)
            and (bias is None or fact(bias).shape == (reader.layout.rows,))
        )


def _is_row_lookup(reader: Reader, value: ir.Value) -> bool:
    node = reader.node
    return is_op(node, "Gather") and node.inputs[0] is value and reader.layout.channels == (0,)


def _has_key_value_cache(model: ir.Model) -> bool:
    """Whether an input of heads is extended and handed back, as a decoder's cache is."""
    return any(
        is_op(node, "Concat", "Attention") and any(out.is_graph_output() for out in node.outputs)
        for value in model.graph.inputs
        if value.shape is not None and len(value.shape) == 4
        for node in value.consumers()
    )
