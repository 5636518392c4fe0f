"""Writing a rounded weight in standard ONNX, in the form that each kind of reader runs fast.

- A matrix product reads DequantizeLinear, which onnxruntime fuses with it into an integer kernel.
- Gather takes rows of codes and scales, and only those rows are decoded.
- Every other reader gets Cast and Mul, which a runtime computes once, as it loads the model.

Codes of a type that Gather or Cast does not take are held in plain bytes: see `decoding`.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from jitcore.compress import decoding
from jitcore.compress.activations import Grid, integer_conv, integer_product, with_room_for_bias
from jitcore.compress.codes import Rounded, is_integer
from jitcore.compress.scheme import Scheme
from jitcore.compress.weights import Layout, Reader
from jitcore.config import WEIGHT_FORMATS
from jitcore.formats import FORMATS
from jitcore.graph.editor import MAX_GROWTH, Editor
from jitcore.graph.nodes import Array, is_op, operand

FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Plan:
    """How one weight is stored, and which of its readers get a decoder of their own."""

    value: ir.Value
    tensor: ir.TensorProtocol
    layout: Layout
    scheme: Scheme
    readers: tuple[Reader, ...]
    product: Reader | None
    lookups: tuple[Reader, ...]
    others: bool
    in_subgraph: bool

    @property
    def by_columns(self) -> bool:
        """Whether each channel is stored as a column, as a matrix product reads it."""
        if self.lookups or (self.product and is_op(self.product.node, "Conv")):
            return False
        return self.product is not None or self.layout.perm == [1, 0]

    @property
    def in_bytes(self) -> bool:
        """Whether the codes are held in uint8, because their own type would not do."""
        scheme = self.scheme
        if WEIGHT_FORMATS[scheme.format].opset is None:
            return True
        if not self.lookups or scheme.bits == 16:
            return False
        # Gather takes neither float8 nor a type below 8 bits. A tied table is widened at load.
        is_tied = self.product is not None or self.others
        return not is_integer(scheme.format) or (scheme.bits < 8 and not is_tied)

    @property
    def opset(self) -> int:
        """The oldest opset that has this encoding, or 0 for any."""
        own = 0 if self.in_bytes else WEIGHT_FORMATS[self.scheme.format].opset or 0
        if self.product is None:
            return own
        return max(own, {"tensor": 10, "channel": 13}.get(self.scheme.granularity or "", 21))


class Encoder:
    """Stores one weight's codes and scales, and points its readers at their decoders."""

    def __init__(self, plan: Plan, rounded: Rounded, editor: Editor, grid: Grid | None) -> None:
        self._plan, self._g, self._grid = plan, editor, grid
        self._shape = tuple(plan.tensor.shape.numpy())
        self._input_axis = 0 if plan.by_columns else 1
        self._keeps_shape = self._can_keep_shape()
        self._scale_levels: Array | None = None
        codes, format = rounded.codes if plan.by_columns else rounded.codes.T, plan.scheme.format
        if plan.in_bytes:
            codes = decoding.to_bytes(codes, format, self._input_axis)
        else:
            dtype = FORMATS[format].dtype if format in FORMATS else codes.dtype
            codes = codes.astype(dtype, order="C", copy=False)
        self._stored = {"codes": codes.reshape(self._shape) if self._keeps_shape else codes}
        if rounded.scales is not None:
            self._stored["scales"] = self._arranged(self._compact_scales(rounded, rounded.scales))
        if rounded.zero_points is not None:
            self._stored["zero_points"] = self._zero_points(self._arranged(rounded.zero_points))
        self.nbytes = sum(ir.Tensor(array).nbytes for array in self._stored.values())

    def _compact_scales(self, rounded: Rounded, scales: Array) -> Array:
        if scales.dtype.itemsize > 1:
            return scales
        levels = decoding.scale_levels(self._plan.scheme.format, rounded.tensor_scale)
        if not decoding.is_worth_decoding(scales, levels.nbytes):
            return rounded.steps()
        self._scale_levels = levels
        return scales.view(np.uint8)

    def _zero_points(self, values: Array) -> Array:
        plan = self._plan
        if plan.product is None and not decoding.is_worth_decoding(values):
            return values.astype(np.float32)
        return values.astype(np.uint8) if plan.in_bytes else values

    def _arranged(self, parameters: Array) -> Array:
        """Scales or zero points, in the shape that the codes' readers want."""
        plan, count = self._plan, len(self._plan.layout.channels)
        if plan.scheme.granularity == "tensor":
            return parameters[:1, :1].reshape(())
        if self._keeps_shape:
            return parameters.reshape(self._shape[:count] + (1,) * (len(self._shape) - count))
        if plan.scheme.granularity == "channel" and (plan.product or plan.by_columns):
            return parameters.reshape(-1)
        return parameters if plan.by_columns else parameters.T

    def _can_keep_shape(self) -> bool:
        """Codes in the weight's own shape need no Reshape, where the scales can broadcast."""
        plan = self._plan
        in_order = plan.layout.view == self._shape and plan.layout.perm == sorted(plan.layout.perm)
        is_plain = not (plan.product or plan.lookups or plan.in_bytes or plan.scheme.block_size)
        return in_order and is_plain

    def write(self, anchor: ir.Node) -> None:
        """`anchor` is a node that runs before every reader, in a graph that they all can see."""
        plan, g, name = self._plan, self._g, self._plan.value.name
        stored = self._stored
        g.move_to(anchor)
        if (grid := self._grid) and plan.product and is_op(conv := plan.product.node, "Conv"):
            levels, scales = with_room_for_bias(conv, stored["codes"], stored["scales"], grid)
            codes = g.constant(levels.reshape(self._shape), f"{name}_codes")
            g.replace(conv, [integer_conv(conv, codes, scales, grid, g)])
            return
        self._parts = parts = {key: g.constant(stored[key], f"{name}_{key}") for key in stored}
        if self._scale_levels is not None:
            parts["scales"] = decoding.looked_up(parts["scales"], self._scale_levels, g)
        elif "scales" in parts:
            parts["scales"] = self._as(parts["scales"], FLOAT)
        tables = {key: self._table(key) for key in parts} if plan.lookups else {}
        if plan.others:
            whole = self._whole()
            for node, index in plan.value.uses():
                if all(node is not lookup.node for lookup in plan.lookups):
                    g.set_input(node, index, whole)
        if plan.product is not None:
            self._feed_product(plan.product)
        for lookup in plan.lookups:
            g.build_before(lookup.node)
            g.replace(lookup.node, [self._rows(tables, operand(lookup.node, 1))])

    def _feed_product(self, reader: Reader) -> None:
        g, scheme, node = self._g, self._plan.scheme, reader.node
        g.build_before(node)
        parts = list(self._parts.values())
        if not self._plan.by_columns:
            # A runtime fuses only codes that it can have to itself. It transposes them at load.
            count = len(parts) if scheme.block_size else 1
            parts[:count] = [g.op("Transpose", part, perm=[1, 0]) for part in parts[:count]]
        if scheme.activations:
            g.replace(node, [integer_product(node, parts[0], parts[1], self._grid, g)])
            return
        axis = {"channel": 1, "block": 0}.get(scheme.granularity or "")
        weight = g.op("DequantizeLinear", *parts, axis=axis, block_size=scheme.block_size)
        g.replace(node, g.like(node, node.inputs[0], weight, *node.inputs[2:], transB=None).outputs)

    def _table(self, key: str) -> ir.Value:
        """A part in a type that Gather takes, and with the axis that a vector lacks."""
        g, part = self._g, self._parts[key]
        if (dtype := g.fact(part).dtype) is not None and dtype.bitwidth < 8:
            part = g.op("Cast", part, to=ir.DataType.INT8)
        return g.op("Unsqueeze", part, axes=[1]) if self._stored[key].ndim == 1 else part

    def _rows(self, tables: dict[str, ir.Value], indices: ir.Value) -> ir.Value:
        g, rank = self._g, self._g.fact(indices).rank
        rows = {
            key: g.op("Gather", table, indices) if self._stored[key].ndim else table
            for key, table in tables.items()
        }
        return self._as(self._decoded(rows, -1 if rank is None else rank), self._plan.tensor.dtype)

    def _whole(self) -> ir.Value:
        g, layout = self._g, self._plan.layout
        weight = self._decoded(self._parts, self._input_axis)
        if not self._keeps_shape and not self._plan.by_columns:
            moved = tuple(layout.view[axis] for axis in layout.perm)
            if moved != (layout.rows, layout.columns):
                weight = g.op("Reshape", weight, g.integers(moved))
            if layout.perm != sorted(layout.perm):
                weight = g.op("Transpose", weight, perm=np.argsort(layout.perm).tolist())
            if layout.view != self._shape:
                weight = g.op("Reshape", weight, g.integers(self._shape))
        return self._as(weight, self._plan.tensor.dtype)

    def _decoded(self, parts: dict[str, ir.Value], axis: int) -> ir.Value:
        """In float32 in every model: in float16 a small weight's scale would underflow."""
        g, plan, codes = self._g, self._plan, parts["codes"]
        if "scales" not in parts:
            return g.op("Cast", codes, to=plan.tensor.dtype)
        if plan.in_bytes:
            values = decoding.from_bytes(codes, plan.scheme.format, axis, plan.layout.columns, g)
        else:
            values = g.op("Cast", codes, to=FLOAT)
        if "zero_points" in parts:
            values = g.op("Sub", values, self._spread(self._as(parts["zero_points"], FLOAT), axis))
        return g.op("Mul", values, self._spread(parts["scales"], axis))

    def _spread(self, scales: ir.Value, axis: int) -> ir.Value:
        """Repeat each block's scale for each of its columns. The last block may be short."""
        g, size, columns = self._g, self._plan.scheme.block_size, self._plan.layout.columns
        if size is None or size >= columns:
            return scales
        if g.opset < 11 or 4 * columns <= MAX_GROWTH:
            blocks = g.constant(np.arange(columns, dtype=np.int32) // size)
        else:
            counted = g.op("Range", np.int32(0), np.int32(columns), np.int32(1))
            blocks = g.op("Div", counted, np.int32(size))
        return g.op("Gather", scales, blocks, axis=axis)

    def _as(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self._g.fact(value).dtype == dtype else self._g.op("Cast", value, to=dtype)
