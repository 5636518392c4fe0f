"""Teaches Numba the types in `arguments`, and converts between their words and Numba's values."""

import operator
from typing import Any, get_args, get_origin

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model, type_callable, typeof_impl

from jitcore.cpu.arguments import OBJECT_HEADER, Atomic, Elements, Matrix, RecordClass, Vector

WORD = ir.IntType(64)


class RecordReference(types.Type):  # type: ignore[misc]
    """A Record in a kernel, which holds its address."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__qualname__}")


class TupleReference(types.Type):  # type: ignore[misc]
    """A Python tuple of records or arrays in a kernel, which holds its address."""

    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"tuple of {item}")


def numba_type(hint: Any) -> Any:
    """The type that a kernel sees, for an annotation."""
    origin, parameters = get_origin(hint), get_args(hint)
    if origin is Elements:
        return types.CPointer(numba.from_dtype(parameters[0]))
    if origin in (Vector, Matrix):
        return types.Array(numba.from_dtype(parameters[0]), origin.ndim, "C")
    if origin is tuple:
        return TupleReference(numba_type(parameters[0]))
    if isinstance(hint, RecordClass):
        return RecordReference(hint)
    return types.float64 if hint is float else types.int64


def from_word(context: Any, builder: Any, kind: Any, word: Any) -> Any:
    """The value of Numba's type `kind` that a word stands for."""
    if isinstance(kind, types.CPointer):
        return builder.inttoptr(word, context.get_value_type(kind))
    if isinstance(kind, types.Array):
        return _array(context, builder, kind, word)
    return builder.bitcast(word, context.get_value_type(kind))


def load_word(builder: Any, address: Any, offset: int = 0) -> Any:
    return builder.load(_word_pointer(builder, address, offset))


def _word_pointer(builder: Any, address: Any, offset: int) -> Any:
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [WORD(offset // 8)])


def _array(context: Any, builder: Any, kind: Any, ndarray: Any) -> Any:
    """A view of a NumPy array object, which starts with its data, rank and shape."""
    data, sizes = (load_word(builder, ndarray, OBJECT_HEADER + offset) for offset in (0, 16))
    shape = [load_word(builder, sizes, 8 * axis) for axis in range(kind.ndim)]
    strides = [WORD(kind.dtype.bitwidth // 8)]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(size, strides[0]))
    array = context.make_array(kind)(context, builder)
    pointer = builder.inttoptr(data, array.data.type)
    context.populate_array(
        array, data=pointer, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


class _AsWord(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, WORD)


class _FieldTypes(AttributeTemplate):  # type: ignore[misc]
    key = RecordReference

    def generic_resolve(self, kind: RecordReference, name: str) -> Any:
        hints = {"address": int, **kind.record.hints}
        return numba_type(hints[name]) if name in hints else None


def _get_field(context: Any, builder: Any, kind: RecordReference, address: Any, name: str) -> Any:
    if name == "address":
        return address
    hint, offset = kind.record.hints[name], kind.record.offset(name)
    if hint == Atomic:
        return builder.add(address, WORD(offset))
    return from_word(context, builder, numba_type(hint), load_word(builder, address, offset))


def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    record, (address, value) = signature.args[0].record, arguments
    value = context.cast(builder, value, signature.args[1], numba_type(record.hints[name]))
    field = _word_pointer(builder, address, record.offset(name))
    builder.store(value, builder.bitcast(field, value.type.as_pointer()))


def _length_type(kind: Any) -> Any:
    return types.int64 if isinstance(kind, TupleReference) else None


def _get_length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return load_word(builder, arguments[0], OBJECT_HEADER)


def _item_type(kind: Any, index: Any) -> Any:
    return kind.item if isinstance(kind, TupleReference) else None


def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    slot = cgutils.gep(builder, _word_pointer(builder, arguments[0], tuple.__basicsize__), index)
    return load_word(builder, builder.load(slot), OBJECT_HEADER)


register_model(RecordReference)(_AsWord)
infer_getattr(_FieldTypes)
lower_getattr_generic(RecordReference)(_get_field)
lower_setattr_generic(RecordReference)(_set_field)
typeof_impl.register(RecordClass, lambda record, _: types.TypeRef(RecordReference(record)))

register_model(TupleReference)(_AsWord)
type_callable(len)(lambda _: _length_type)
lower_builtin(len, TupleReference)(_get_length)
type_callable(operator.getitem)(lambda _: _item_type)
lower_builtin(operator.getitem, TupleReference, types.Integer)(_get_item)
