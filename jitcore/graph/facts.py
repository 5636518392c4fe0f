"""What is certain about a value before the model runs."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from jitcore.graph.dims import Dim, Shape, fixed
from jitcore.graph.nodes import Array

MAX_CONTENT = 64
"""The most elements that are followed one by one: enough for any shape or list of pads."""

CONTENT_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


@dataclass(frozen=True, eq=False)
class Fact:
    """A tensor's element type, shape and elements. None stands for not known."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: Array | None = None
    """An object array of dimensions, for the small integer tensors that describe shapes."""
    computable: bool = False
    """Whether it follows from constants alone, though it may be too large to store."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = fixed(self.shape)
        return None if sizes is None else tuple(sizes)

    @property
    def nbytes(self) -> int | None:
        sizes = self.static_shape
        if sizes is None or not self.dtype or self.dtype == ir.DataType.STRING:
            return None
        return math.ceil(math.prod(sizes) * self.dtype.itemsize)

    @property
    def elements(self) -> list[Dim] | None:
        return None if self.content is None else list(self.content.ravel())

    @property
    def integers(self) -> list[int] | None:
        """The elements, if none is symbolic."""
        return fixed(self.elements)


def fact_of_tensor(tensor: ir.TensorProtocol) -> Fact:
    followed = tensor.dtype in CONTENT_TYPES and tensor.size <= MAX_CONTENT
    content = tensor.numpy().astype(np.int64).astype(object) if followed else None
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), content, computable=True)
