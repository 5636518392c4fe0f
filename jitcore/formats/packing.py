"""Codes to bytes and back, as ONNX packs them: over the flat tensor, low bits first."""

from math import prod

import numpy as np

from jitcore.formats.table import Array, Format


def pack(codes: Array, format: Format) -> Array:
    """New flat bytes for `codes`, which have the format's dtype. Padding bits are zero."""
    if format.codes_per_byte == 1:
        return codes.flatten().view(np.uint8)
    flat = codes.ravel().view(np.uint8)
    data = np.zeros(format.packed_bytes(flat.size), np.uint8)
    for slot in range(format.codes_per_byte):
        part = flat[slot :: format.codes_per_byte] & (2**format.bits - 1)
        data[: part.size] |= part << (slot * format.bits)
    return data


def unpack(data: Array, format: Format, shape: tuple[int, ...]) -> Array:
    """The codes in `data`: a view of it where they fill whole bytes."""
    if format.codes_per_byte == 1:
        return data.view(format.dtype).reshape(shape)
    slots = np.empty((data.size, format.codes_per_byte), np.uint8)
    for slot in range(format.codes_per_byte):
        slots[:, slot] = (data >> (slot * format.bits)) & (2**format.bits - 1)
    return slots.ravel()[: prod(shape)].view(format.dtype).reshape(shape)
