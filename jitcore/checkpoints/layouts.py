"""What a layout of compressed shards must supply, and jitcore's own: that of `jitcore.save`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jitcore.compress.mappings import fitted_scheme
from jitcore.compress.scheme import NO_SMALLER, Scheme, narrowed
from jitcore.compress.weights import NotAWeight
from jitcore.config import Config
from jitcore.formats import FORMATS, Array, layout_of
from jitcore.io.safetensors_file import Spec
from jitcore.io.tensors import Parts, make_index, quantized_arrays
from jitcore.quant import dequantize

Keys = dict[tuple[str, str], str]
"""The key in the file of each tensor's array in each role."""


class Encoded(NamedTuple):
    """Some rows of a tensor: their share of each stored array, and the values they stand for."""

    arrays: Mapping[str, Array]
    recovered: Array


class Layout(Protocol):
    """Its repr tells it from any layout that would write other bytes."""

    def plan(self, name: str, spec: Spec, scheme: Scheme, config: Config) -> tuple[Scheme, Parts]:
        """What a tensor will be stored as. An Array among the parts is final. Raises NotAWeight."""

    def encode(self, rows: Array, scheme: Scheme) -> Encoded:
        """Raises InvalidValue if a value is not finite."""

    def index(self, tensors: Mapping[str, Parts]) -> tuple[Keys, dict[str, str]]:
        """The keys, and the file's metadata."""

    def leaves_zeros_alone(self) -> bool:
        """Whether a tensor of zeros is left alone."""

    def loaded_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The type that a compressed tensor of this type comes back in."""


def nbytes(parts: Parts) -> int:
    return sum(array.nbytes for array in parts.arrays.values())


def has_independent_rows(scheme: Scheme, rank: int) -> bool:
    """Whether a range along axis 0 can be encoded without seeing the rest."""
    if scheme.granularity is None:
        return rank > 0
    shares = scheme.granularity == "tensor" or FORMATS[scheme.format].has_tensor_scale
    return rank > 1 and not shares


@dataclass(frozen=True)
class SavedLayout:
    """Byte for byte what `optimize` writes for a mapping of the same tensors."""

    def plan(self, name: str, spec: Spec, scheme: Scheme, config: Config) -> tuple[Scheme, Parts]:
        if scheme.granularity is not None:
            scheme = fitted_scheme(scheme, len(spec.shape))
            parts = _quantized_parts(spec.shape, scheme)
        elif spec.dtype.itemsize <= 2:
            raise NotAWeight(f"already {spec.dtype.name}")
        else:
            parts = Parts({"array": Spec(np.dtype(scheme.format), spec.shape)})
        if nbytes(parts) >= spec.nbytes and (config.min_elements or config.min_rank):
            raise NotAWeight(NO_SMALLER)
        return scheme, parts

    def encode(self, rows: Array, scheme: Scheme) -> Encoded:
        if scheme.granularity is None:
            narrow, _ = narrowed(rows, scheme.format)
            return Encoded({"array": narrow}, narrow)
        rounded = scheme.round(rows, 0, min(1, rows.ndim - 1))
        return Encoded(quantized_arrays(rounded), dequantize(rounded, rows.dtype))

    def index(self, tensors: Mapping[str, Parts]) -> tuple[Keys, dict[str, str]]:
        return make_index(tensors)

    def leaves_zeros_alone(self) -> bool:
        return True

    def loaded_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype


def _quantized_parts(shape: tuple[int, ...], scheme: Scheme) -> Parts:
    row = FORMATS[scheme.format]
    axis = {"channel": 0, "block": min(1, len(shape) - 1)}.get(scheme.granularity or "")
    scales = layout_of(shape, axis, scheme.block_size).scale_shape
    arrays = {
        "data": Spec(np.dtype(np.uint8), (row.packed_bytes(math.prod(shape)),)),
        "scale": Spec(row.scale_dtype, scales),
    }
    if not row.signed:
        arrays["zero_point"] = Spec(row.dtype, scales)
    if row.has_tensor_scale:
        arrays["tensor_scale"] = Spec(np.dtype(np.float32), ())
    layout = {"format": row.name, "shape": shape, "axis": axis, "block_size": scheme.block_size}
    return Parts(arrays, layout)
