"""`save` and `load`: quantized tensors and arrays in one safetensors file (docs/files.md)."""

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jitcore.arrays import as_array
from jitcore.errors import InvalidModel, InvalidType, InvalidValue
from jitcore.io.safetensors_file import (
    METADATA_KEY,
    Array,
    SafetensorsFile,
    is_portable,
    write_file,
)
from jitcore.io.sources import StrPath, as_path
from jitcore.quant import QuantizedTensor

FORMAT_VERSION = 1

_INDEX_KEY = "jitcore"
_LAYOUT_FIELDS = ("format", "shape", "axis", "block_size")

# Numbers that safetensors has no type for. They are stored as bytes, and the index names the type.
_OTHER_DTYPES = {
    dtype.name: dtype
    for scalar in (np.complex64, np.complex128, *vars(ml_dtypes).values())
    if isinstance(scalar, type) and issubclass(scalar, np.generic)
    if not is_portable(dtype := np.dtype(scalar))
}


def save(path: StrPath, tensors: Mapping[str, QuantizedTensor | Array]) -> None:
    """Write quantized tensors and arrays, by name, to one safetensors file.

    Arrays may have any strides and any numeric or boolean dtype, those of ml_dtypes included. The
    folder is created. If writing fails, WriteError is raised and an earlier file stays whole.
    """
    path = as_path(path)
    if not isinstance(tensors, Mapping):
        raise InvalidType(
            f"tensors must map names to tensors, got {type(tensors).__name__}; "
            "use save(path, {'name': tensor})"
        )
    arrays: dict[str, Array] = {}

    def store(array: Array, name: str, suffix: str = "") -> str:
        key = (name + suffix).encode(errors="backslashreplace").decode()
        while key in arrays or key == METADATA_KEY or (key != name and key in tensors):
            key += "_"
        arrays[key] = array
        return key

    entries = []
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise InvalidType(f"tensor names must be strings, got {name!r}")
        entry: dict[str, Any] = {"name": name}
        if isinstance(tensor, QuantizedTensor):
            tensor = tensor.to_host()
            entry |= {field: getattr(tensor, field) for field in _LAYOUT_FIELDS}
            entry["data"] = store(tensor.data, name, ".data")
            entry["scale"] = store(tensor.scale, name, ".scale")
            if tensor.zero_point is not None:
                entry["zero_point"] = store(tensor.zero_point, name, ".zero_point")
            if tensor.tensor_scale is not None:
                entry["tensor_scale"] = store(np.array(tensor.tensor_scale), name, ".tensor_scale")
        else:
            entry["array"] = store(_storable(tensor, name), name)
        entries.append(entry)
    dtypes = {
        key: array.dtype.name for key, array in arrays.items() if not is_portable(array.dtype)
    }
    index = {"version": FORMAT_VERSION, "tensors": entries, "dtypes": dtypes}
    write_file(path, arrays, {_INDEX_KEY: json.dumps(index, separators=(",", ":"))})


def _storable(tensor: object, name: str) -> Array:
    array = as_array(tensor, f"tensor {name!r}")
    if not is_portable(array.dtype) and array.dtype.name not in _OTHER_DTYPES:
        raise InvalidType(
            f"tensor {name!r} has dtype {array.dtype}; expected a QuantizedTensor, or an array of "
            "booleans or of numbers no wider than float64"
        )
    return array


def load(path: StrPath) -> dict[str, QuantizedTensor | Array]:
    """Read what `save` wrote, in its order. Any other safetensors file gives plain arrays.

    The results are in memory, and do not depend on the file. Raises InvalidModel for a file that is
    missing, cut off, inconsistent, or written in a newer format.
    """
    path = as_path(path)
    file = SafetensorsFile(path)
    if _INDEX_KEY not in file.metadata:
        return {name: file.read(name) for name in file.names}
    try:
        index = _parse_index(file.metadata[_INDEX_KEY])
        if index["version"] > FORMAT_VERSION:
            raise InvalidModel(
                f"'{path}' is in version {index['version']} of jitcore's format, and this "
                f"jitcore reads up to version {FORMAT_VERSION}. Upgrade jitcore."
            )
        return _Assembler(file, _field(index, "dtypes", dict)).all(_field(index, "tensors", list))
    except _Inconsistent as error:
        raise InvalidModel(f"'{path}' is damaged: {error}. Download or save it again.") from None


class _Inconsistent(Exception):
    """The index is malformed, or disagrees with the stored arrays."""


def _parse_index(text: str) -> Any:
    try:
        index = json.loads(text)
    except (ValueError, RecursionError):
        raise _Inconsistent("its index is not JSON") from None
    if _field(index, "version", int) < 1:
        raise _Inconsistent(f"its format version is {index['version']}")
    return index


def _field(record: object, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(name)) is not kind:
        raise _Inconsistent(f"its index lacks a valid {name!r}")
    return record[name]


class _Assembler:
    """Builds the tensors of an index, using each stored array exactly once."""

    def __init__(self, file: SafetensorsFile, dtypes: dict[str, Any]) -> None:
        self._file = file
        self._dtypes = dtypes
        self._unread = set(file.names)

    def all(self, entries: list[Any]) -> dict[str, QuantizedTensor | Array]:
        tensors: dict[str, QuantizedTensor | Array] = {}
        for entry in entries:
            name = _field(entry, "name", str)
            if name in tensors:
                raise _Inconsistent(f"its index lists {name!r} twice")
            plain = "array" in entry
            tensors[name] = self._array(entry, "array") if plain else self._quantized(entry)
        if self._unread:
            raise _Inconsistent(f"its index does not account for {min(self._unread)!r}")
        return tensors

    def _quantized(self, entry: dict[str, Any]) -> QuantizedTensor:
        if missing := [field for field in _LAYOUT_FIELDS if field not in entry]:
            raise _Inconsistent(f"tensor {entry['name']!r} has no {missing[0]!r}")
        name, data = entry["name"], self._array(entry, "data")
        optional = [role for role in ("zero_point", "tensor_scale") if role in entry]
        stored = {role: self._array(entry, role) for role in ("scale", *optional)}
        try:
            tensor = QuantizedTensor(
                data,
                stored["scale"],
                stored.get("zero_point"),
                _field(entry, "format", str),
                _field(entry, "shape", list),
                entry["axis"],
                entry["block_size"],
                stored.get("tensor_scale"),
            )
        except (InvalidType, InvalidValue) as error:
            raise _Inconsistent(f"in tensor {name!r}, {error}") from None
        # The constructor converts and fills in what it can, but `save` writes the final form.
        for role, array in stored.items():
            kept = getattr(tensor, role)
            if kept is None or (kept.dtype, kept.shape) != (array.dtype, array.shape):
                raise _Inconsistent(
                    f"tensor {name!r} is {tensor.format}, which has no {role} of type "
                    f"{array.dtype} and shape {array.shape}"
                )
        for field in ("axis", "block_size"):
            if entry[field] != getattr(tensor, field):
                raise _Inconsistent(f"{field} {entry[field]!r} does not fit tensor {name!r}")
        return tensor

    def _array(self, entry: dict[str, Any], role: str) -> Array:
        key = _field(entry, role, str)
        if key not in self._unread:
            raise _Inconsistent(f"the array {key!r} is missing, or is used twice")
        self._unread.remove(key)
        array = self._file.read(key)
        if key not in self._dtypes:
            return array
        dtype = _OTHER_DTYPES.get(str(self._dtypes[key]))
        if dtype is None or array.dtype != np.uint8 or array.shape[-1:] != (dtype.itemsize,):
            raise _Inconsistent(f"the array {key!r} cannot be read as {self._dtypes[key]!r}")
        return array.reshape(-1).view(dtype).reshape(array.shape[:-1])
