"""The types of a kernel's parameters, and how Python turns each value into one 64-bit word.

Besides the types defined here there are `int`, `bool`, `float`, and `tuple[X, ...]` of a Record
or of Address. `lowering` is the other side: it turns the words back into values in a kernel.
"""

import ctypes
import inspect
import operator
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Self,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
)

import numpy as np

from jitcore.formats import Array

# NumPy arrays and ctypes structures both hold the address of their data right after this header.
OBJECT_HEADER = object.__basicsize__
_word_at = ctypes.c_size_t.from_address

Address: TypeAlias = Annotated[int, "address"]
"""Pass an array of any type and strides, an address, or None for 0."""

Function: TypeAlias = Annotated[int, "function"]
"""Pass a kernel, a ctypes function, or None for 0. Kernels call it with `invoke`."""

Atomic: TypeAlias = Annotated[int, "atomic"]
"""A field that threads share. A kernel gets its address, for `exchange`, `observe`, `publish`."""

_Element = TypeVar("_Element", bound=np.generic)


class _Indexed(Generic[_Element]):
    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...


class Elements(_Indexed[_Element]):
    """A typed pointer, with no length. Pass what an Address takes."""


class Vector(_Indexed[_Element]):
    """A C-contiguous array with one axis. A kernel gets a Numba array."""

    ndim = 1
    shape: tuple[int]


class Matrix(_Indexed[_Element]):
    """A C-contiguous array with two axes. A kernel gets a Numba array."""

    ndim = 2
    shape: tuple[int, int]


def address_of(memory: Array | int | None) -> int:
    """The word for an Address. For an array it is `ctypes.data`, in a tenth of the time."""
    if isinstance(memory, np.ndarray):
        return _word_at(id(memory) + OBJECT_HEADER).value
    return 0 if memory is None else operator.index(memory)


def _function_address(function: Any) -> int:
    is_kernel = hasattr(type(function), "address")  # on the instance it would hide compile errors
    return ctypes.cast(function.address if is_kernel else function, ctypes.c_void_p).value or 0


_CONVERTERS: dict[Any, Callable[[Any], int | float]] = {
    int: operator.index,
    bool: bool,
    float: float,
    Atomic: operator.index,
    Address: address_of,
    Function: _function_address,
}


def converter(hint: Any) -> Callable[[Any], int | float]:
    """The function that turns a value of this type into its word.

    The word of an array or a tuple is the address of the Python object, whose fields the kernel
    reads itself: that is faster than reading them here.
    """
    origin = get_origin(hint)
    if hint in _CONVERTERS:
        return _CONVERTERS[hint]
    if origin is Elements:
        return address_of
    if origin in (Vector, Matrix):
        return _array_converter(np.dtype(*get_args(hint)), origin.ndim)
    if origin is tuple:
        return _instance_converter(tuple, id)
    if isinstance(hint, RecordClass):
        return _instance_converter(hint, ctypes.addressof)
    raise TypeError(f"a kernel cannot take {hint!r}; see jitcore.cpu.arguments for what it can")


def _array_converter(dtype: np.dtype[Any], ndim: int) -> Callable[[Any], int]:
    def convert(array: Any) -> int:
        if not isinstance(array, np.ndarray):
            got = type(array).__name__
        elif array.dtype != dtype or array.ndim != ndim or not array.flags.c_contiguous:
            got = f"{array.dtype} with shape {array.shape} and strides {array.strides}"
        else:
            return id(array)
        raise TypeError(f"the kernel takes a C-contiguous {ndim}-D array of {dtype}, got {got}")

    return convert


def _instance_converter(kind: Any, word_of: Callable[[Any], int]) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if not isinstance(value, kind):
            raise TypeError(f"the kernel takes a {kind.__name__}, got {type(value).__name__}")
        return word_of(value)

    return convert


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureClass
else:
    _StructureClass = type(ctypes.Structure)


class RecordClass(_StructureClass):
    """Lays out a Record from its annotations."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        cls.hints: dict[str, Any] = {}  # of the fields that kernels see
        cls.converters: dict[str, Callable[[Any], Any]] = {}
        fields: list[tuple[str, Any]] = []
        for name, hint in inspect.get_annotations(cls).items():
            (c_type,) = getattr(hint, "__metadata__", [None])
            if isinstance(c_type, type):
                cls.converters[name] = lambda value: value
            else:
                c_type = ctypes.c_double if hint is float else ctypes.c_int64
                cls.hints[name], cls.converters[name] = hint, converter(hint)
            fields.append((name, c_type))
        if fields:
            cls._fields_ = fields


class Record(ctypes.Structure, metaclass=RecordClass):
    """A C structure that Python and kernels share, and that kernels take by reference.

    Annotate each field as a kernel's parameter, or as `Annotated[T, ctypes type]` to hide it from
    kernels. The constructor takes what a kernel call would, and keeps it alive; other fields start
    as 0. Afterwards Python reads and assigns bare words.
    """

    def __init__(self, **values: Any) -> None:
        self._kept, converters = values, type(self).converters
        for name, value in values.items():
            setattr(self, name, converters[name](value))

    def replace(self, **values: Any) -> Self:
        """A copy with other values in some fields. That is faster than making a large record."""
        copy = type(self).from_buffer_copy(self)
        Record.__init__(copy, **values)
        copy._original = self  # keeps what the other fields point to
        return copy

    @classmethod
    def offset(cls, field: str) -> int:
        """Where a field is within the record, in bytes."""
        return int(getattr(cls, field).offset)

    @property
    def address(self) -> int:
        """Where the record is. Kernels have this attribute too."""
        return ctypes.addressof(self)
