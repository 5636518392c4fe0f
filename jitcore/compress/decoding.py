"""The pieces of a decoder for numbers that Gather or Cast cannot take in their own type."""

import math

import numpy as np
import onnx_ir as ir

from jitcore.formats import Array, Format
from jitcore.formats.scaling import widen
from jitcore.graph.editor import Editor

FLOAT = ir.DataType.FLOAT

_NODE_BYTES = 128  # roughly what a node takes in the file


def to_bytes(codes: Array, format: Format, axis: int) -> Array:
    """Cut a matrix along `axis` into as many parts as a byte holds codes, and overlay them.

    The first part is in the lowest bits, so that a Concat puts the decoded parts in order.
    """
    if format.codec == "integer":
        fields = (codes.astype(np.int8, order="C") - format.lowest).view(np.uint8)
    else:
        fields = np.ascontiguousarray(codes).view(np.uint8)
    length = math.ceil(codes.shape[axis] / format.codes_per_byte)
    first, *rest = np.split(fields, range(length, codes.shape[axis], length), axis)
    packed = first.copy()
    for place, part in enumerate(rest, 1):
        packed[: part.shape[0], : part.shape[1]] |= part << (place * format.bits)
    return packed


def from_bytes(packed: ir.Value, format: Format, axis: int, length: int, g: Editor) -> ir.Value:
    """Build the inverse of `to_bytes`, which gives `length` unscaled floats along `axis`."""
    if format.codes_per_byte == 1:
        return looked_up(packed, format.levels, g)
    rest, parts, base = g.op("Cast", packed, to=FLOAT), [], np.float32(2**format.bits)
    for _ in range(format.codes_per_byte - 1):
        high = g.op("Floor", g.op("Mul", rest, 1 / base))
        parts.append(g.op("Sub", rest, g.op("Mul", high, base)))
        rest = high
    fields = g.op("Concat", *parts, rest, axis=axis)
    if length % format.codes_per_byte:
        fields = g.op("Slice", fields, starts=[0], ends=[length], axes=[axis])
    if format.codec != "integer":
        return looked_up(fields, format.levels, g)
    return g.op("Sub", fields, np.float32(-format.lowest)) if format.lowest else fields


def looked_up(fields: ir.Value, levels: Array, g: Editor) -> ir.Value:
    """No stored code stands for NaN or infinity, so the table need not hold those."""
    table = g.constant(np.nan_to_num(levels, posinf=0, neginf=0), "levels")
    return g.op("Gather", table, g.op("Cast", fields, to=ir.DataType.INT32))


def is_worth_decoding(narrow: Array, table_bytes: int = 0) -> bool:
    """Whether these scales or zero points, with their decoder, are smaller than float32 ones."""
    return 3 * narrow.size > table_bytes + 2 * _NODE_BYTES


def scale_levels(format: Format, tensor_scale: np.float32 | None) -> Array:
    """What each bit pattern of a scale of one byte stands for, up to the first that is NaN.

    They are looked up, since Cast takes e8m0 only from opset 24 and Android has no float8.
    """
    patterns = np.arange(256, dtype=np.uint8).view(format.scale_dtype)
    return widen(patterns[: np.isnan(patterns).argmax()], tensor_scale)
