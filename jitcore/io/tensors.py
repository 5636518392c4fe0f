"""`save` and `load`: quantized tensors and arrays in one safetensors file (docs/files.md)."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jitcore.errors import InvalidModel, InvalidType, InvalidValue
from jitcore.io.safetensors_file import (
    METADATA_KEY,
    Array,
    SafetensorsFile,
    Spec,
    is_portable,
    write_file,
)
from jitcore.io.sources import StrPath, as_path
from jitcore.quant import QuantizedTensor
from jitcore.support.arrays import as_array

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


class Parts(NamedTuple):
    """A tensor as it is stored: its arrays by role, and for a quantized one the layout fields."""

    arrays: Mapping[str, Array | Spec]
    layout: Mapping[str, Any] = {}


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
    parts = {name: _parts(name, tensor) for name, tensor in tensors.items()}
    keys, metadata = make_index(parts)
    arrays = {key: np.asarray(parts[name].arrays[role]) for (name, role), key in keys.items()}
    write_file(path, arrays, metadata)


def make_index(tensors: Mapping[str, Parts]) -> tuple[dict[tuple[str, str], str], dict[str, str]]:
    """Return the key of each tensor's array in each role, and the file's metadata."""
    keys: dict[tuple[str, str], str] = {}
    taken, entries, dtypes = {METADATA_KEY}, [], {}
    for name, (arrays, layout) in tensors.items():
        entry = {"name": name, **layout}
        for role, array in arrays.items():
            key = name if role == "array" else f"{name}.{role}"
            key = key.encode(errors="backslashreplace").decode()
            while key in taken or (key != name and key in tensors):
                key += "_"
            taken.add(key)
            keys[name, role] = entry[role] = key
            if not is_portable(array.dtype):
                dtypes[key] = array.dtype.name
        entries.append(entry)
    index = {"version": FORMAT_VERSION, "tensors": entries, "dtypes": dtypes}
    return keys, {_INDEX_KEY: json.dumps(index, separators=(",", ":"))}


def quantized_arrays(tensor: QuantizedTensor) -> dict[str, Array]:
    arrays = {"data": tensor.data, "scale": tensor.scale}
    if tensor.zero_point is not None:
        arrays["zero_point"] = tensor.zero_point
    if tensor.tensor_scale is not None:
        arrays["tensor_scale"] = np.array(tensor.tensor_scale)
    return arrays


def _parts(name: object, tensor: object) -> Parts:
    if not isinstance(name, str):
        raise InvalidType(f"tensor names must be strings, got {name!r}")
    if not isinstance(tensor, QuantizedTensor):
        return Parts({"array": _storable(tensor, name)})
    layout = {field: getattr(tensor, field) for field in _LAYOUT_FIELDS}
    return Parts(quantized_arrays(tensor.to_host()), layout)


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
    with _index_of(file) as (entries, dtypes):
        return _Assembler(file, dtypes).all(entries)


def readers(file: SafetensorsFile) -> dict[str, Callable[[], QuantizedTensor | Array]]:
    """For each tensor that `load` would give, a function that reads it alone."""
    if _INDEX_KEY not in file.metadata:
        return {name: functools.partial(file.read, name) for name in file.names}

    def read(entry: Any) -> QuantizedTensor | Array:
        with _reporting_damage(file):
            return _Assembler(file, dtypes).one(entry)

    with _index_of(file) as (entries, dtypes):
        return {_field(entry, "name", str): functools.partial(read, entry) for entry in entries}


def plain_contents(file: SafetensorsFile) -> dict[str, tuple[str, Spec]] | None:
    """The key and the spec of each array that `load` would give. None if any is quantized."""
    if _INDEX_KEY not in file.metadata:
        return {name: (name, file.spec(name)) for name in file.names}
    with _index_of(file) as (entries, dtypes):
        names = [_field(entry, "name", str) for entry in entries]
        if not all("array" in entry for entry in entries):
            return None
        keys = [_field(entry, "array", str) for entry in entries]
        if sorted(keys) != sorted(file.names) or len(set(names)) < len(names):
            raise _Inconsistent("its index does not list each array once")
        return {n: (key, _spec(file, key, dtypes)) for n, key in zip(names, keys, strict=True)}


@contextmanager
def _index_of(file: SafetensorsFile) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    with _reporting_damage(file):
        index = _parse_index(file.metadata[_INDEX_KEY])
        if index["version"] > FORMAT_VERSION:
            raise InvalidModel(
                f"'{file.path}' is in version {index['version']} of jitcore's format, and this "
                f"jitcore reads up to version {FORMAT_VERSION}. Upgrade jitcore."
            )
        yield _field(index, "tensors", list), _field(index, "dtypes", dict)


@contextmanager
def _reporting_damage(file: SafetensorsFile) -> Iterator[None]:
    try:
        yield
    except _Inconsistent as error:
        raise InvalidModel(
            f"'{file.path}' is damaged: {error}. Download or save it again."
        ) from None


def _spec(file: SafetensorsFile, key: str, dtypes: dict[str, Any]) -> Spec:
    stored = file.spec(key)
    if key not in dtypes:
        return stored
    dtype = _OTHER_DTYPES.get(str(dtypes[key]))
    if dtype is None or stored.dtype != np.uint8 or stored.shape[-1:] != (dtype.itemsize,):
        raise _Inconsistent(f"the array {key!r} cannot be read as {dtypes[key]!r}")
    return Spec(dtype, stored.shape[:-1])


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
            tensors[name] = self.one(entry)
        if self._unread:
            raise _Inconsistent(f"its index does not account for {min(self._unread)!r}")
        return tensors

    def one(self, entry: dict[str, Any]) -> QuantizedTensor | Array:
        return self._array(entry, "array") if "array" in entry else self._quantized(entry)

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
        spec = _spec(self._file, key, self._dtypes)
        return self._file.read(key).reshape(-1).view(spec.dtype).reshape(spec.shape)
