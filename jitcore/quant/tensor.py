"""The result of quantizing."""

from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitcore.arrays import as_array
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FORMATS, Array, Format, pack, unpack
from jitcore.quant.checks import (
    Parameters,
    check_codes,
    check_format,
    check_integer,
    check_parameters,
)


class QuantizedTensor:
    """Packed codes with their scales and zero points: `value = (code - zero_point) * scale`.

    Get one from `quantize` or `from_codes`. The constructor takes codes that are already packed,
    and keeps them without a copy. Attributes cannot be reassigned.
    """

    __slots__ = ("_data", "_format", "_parameters", "_shape")

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike | None,
        format: str,
        shape: tuple[int, ...],
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        self._format = check_format(format)
        self._shape = _check_shape(shape)
        self._data = np.asarray(as_array(data, "data"), order="C")
        size = self._format.packed_bytes(prod(self._shape))
        if self._data.dtype != np.uint8 or self._data.shape != (size,):
            raise InvalidValue(
                f"data is {self._data.dtype} of shape {self._data.shape}, but {self.format} codes "
                f"of shape {self._shape} pack into uint8 of shape ({size},); for unpacked codes "
                "use QuantizedTensor.from_codes"
            )
        self._parameters = check_parameters(
            self._shape, self._format, scale, zero_point, axis, block_size
        )

    @classmethod
    def _trusted(
        cls, data: Array, format: Format, shape: tuple[int, ...], parameters: Parameters
    ) -> Self:
        self = cls.__new__(cls)
        self._data, self._format, self._shape, self._parameters = data, format, shape, parameters
        return self

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scale: ArrayLike,
        *,
        zero_point: ArrayLike | None = None,
        axis: int | None = None,
        block_size: int | None = None,
        format: DTypeLike | None = None,
        tensor_scale: float | None = None,
    ) -> Self:
        """Pack a copy of unpacked `codes`, with parameters shaped as in ONNX DequantizeLinear.

        `format` is by default the dtype of `codes`; when it is named, any integers in its range
        will do. `tensor_scale` is for formats with two levels of scales.
        """
        array = as_array(codes, "codes")
        if format is None and array.dtype.name not in FORMATS:
            raise InvalidType(
                f"codes have dtype {array.dtype}, which is not a format; pass format=, "
                f"one of {', '.join(FORMATS)}"
            )
        row = check_format(array.dtype if format is None else format)
        if tensor_scale is not None:
            raise InvalidValue(
                f"{row.name} has no tensor_scale, got {tensor_scale!r}; multiply it into scale"
            )
        parameters = check_parameters(array.shape, row, scale, zero_point, axis, block_size)
        data = pack(check_codes(array, row, "codes"), row)
        return cls._trusted(data, row, array.shape, parameters)

    def codes(self) -> Array:
        """The codes unpacked, in the tensor's shape and the format's dtype.

        For formats of whole bytes this is a view of `data`.
        """
        return unpack(self._data, self._format, self._shape)

    @property
    def data(self) -> Array:
        """The codes as flat uint8, packed as ONNX packs them: in C order, low bits first."""
        return self._data

    @property
    def scale(self) -> Array:
        """The float32 scales, in the shape that ONNX gives them."""
        return self._parameters.scale

    @property
    def zero_point(self) -> Array | None:
        """The codes that stand for zero, unpacked and shaped as `scale`. None means code 0."""
        return self._parameters.zero_point

    @property
    def format(self) -> str:
        """The name of the format."""
        return self._format.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return self._shape

    @property
    def axis(self) -> int | None:
        """The axis that scales or blocks run along, never negative. None for one scale."""
        return self._parameters.axis

    @property
    def block_size(self) -> int | None:
        """How many elements along `axis` share a scale. None without blocks."""
        return self._parameters.block_size

    @property
    def nbytes(self) -> int:
        """The bytes of `data`, `scale` and `zero_point` together."""
        zero_bytes = 0 if self.zero_point is None else self.zero_point.nbytes
        return self._data.nbytes + self.scale.nbytes + zero_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that what is unpickled is checked.
        parts = self.data, self.scale, self.zero_point, self.format, self.shape
        return type(self), (*parts, self.axis, self.block_size)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(format={self.format!r}, shape={self.shape}, axis={self.axis}, "
            f"block_size={self.block_size}, nbytes={self.nbytes})"
        )


def _check_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise InvalidType(f"shape must be a tuple of integers, got {shape!r}")
    sizes = tuple(check_integer(size, "each size in shape") for size in shape)
    try:
        np.broadcast_to(np.float64(0), sizes)
    except (OverflowError, ValueError) as error:
        raise InvalidValue(f"no array can have shape {sizes}: {error}") from None
    return sizes
