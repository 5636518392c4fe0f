"""Tensors whose data stays where it is, in a file or in the caller's objects, until it is used.

onnx_ir's ExternalTensor maps its file (see `SourceFile.read`), and its LazyTensor either keeps an
array for good or loads it on every use. These keep one only while someone holds it, and hand it out
read-only. Each has a name of its own, since onnx_ir renames a tensor along with its value.
"""

import math
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from jitcore.errors import InvalidModel
from jitcore.io import sniff, wire
from jitcore.io.background import MIN_BYTES, in_background
from jitcore.io.fields import data_type, read_properties, text
from jitcore.io.sources import DataFolder, Readable, SourceFile

Array = npt.NDArray[Any]

_CHUNK_BYTES = 4 << 20
_READ_WHOLE_BYTES = 1 << 20  # below this, one read of everything is quicker than many small ones


class _OnDemandTensor(ir.Tensor[Array]):
    """Loads its array when asked, and keeps only a weak reference to a large one."""

    def __init__(self, dtype: ir.DataType, dims: tuple[int, ...]) -> None:
        # An empty stand-in: onnx_ir exports no base class for tensors without an array.
        super().__init__(np.empty(0, dtype.numpy()), dtype, shape=ir.Shape(dims))
        self._count = math.prod(dims)
        self._loaded: weakref.ref[Array] | None = None
        self._small: Array | None = None

    def _load(self) -> Array:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return (self._count * self.dtype.bitwidth + 7) // 8

    @property
    def raw(self) -> Array:
        return self.numpy()

    def numpy(self) -> Array:
        array = self._loaded() if self._loaded else None
        if array is None:
            array = _read_only(self._load())
            self._loaded = weakref.ref(array)
            if self.nbytes <= wire.SMALL:  # shapes and scalars are read over and over
                self._small = array
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().copy().__dlpack__(stream=stream)

    def tofile(self, file: Any) -> None:
        for chunk in chunks(self):
            file.write(chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the data, since a file's descriptor means nothing elsewhere."""
        labels = self.name, self.doc_string, dict(self.metadata_props)
        return _in_memory, (self.numpy(), self.dtype, *labels)

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype},{self.shape}>(name={self.name!r})"


class FileTensor(_OnDemandTensor):
    """Raw data at an offset in the model's file, in an external one, or in a temporary one."""

    def __init__(
        self, dtype: ir.DataType, dims: tuple[int, ...], file: Readable, offset: int
    ) -> None:
        super().__init__(dtype, dims)
        self.file = file
        self.offset = offset

    def __deepcopy__(self, memo: object = None) -> ir.TensorProtocol:
        return TensorSharer().share(self)

    __copy__ = __deepcopy__

    def _load(self) -> Array:
        data = self.file.read(self.offset, self.nbytes)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape).numpy()
        return data.view(self.dtype.numpy()).reshape(self.shape.numpy())

    def tobytes(self) -> bytes:
        return self.file.read(self.offset, self.nbytes).tobytes()


class ProtoTensor(_OnDemandTensor):
    """The data of a TensorProto, which is only ever read.

    `compact` says that the proto's own encoding is to be written back: varints can take less room
    than raw data.
    """

    def __init__(
        self, dtype: ir.DataType, dims: tuple[int, ...], proto: onnx.TensorProto, compact: bool
    ) -> None:
        super().__init__(dtype, dims)
        self.proto = proto
        self.compact = compact

    def _load(self) -> Array:
        return ir.serde.TensorProtoTensor(self.proto).numpy()

    def tobytes(self) -> bytes:
        return ir.serde.TensorProtoTensor(self.proto).tobytes()


class _SharedTensor(_OnDemandTensor):
    """The data of any other tensor."""

    def __init__(self, source: ir.TensorProtocol) -> None:
        super().__init__(source.dtype, _dims(source))
        self._source: ir.TensorProtocol = (
            source._source if isinstance(source, _SharedTensor) else source
        )

    def _load(self) -> Array:
        return self._source.numpy()

    def tobytes(self) -> bytes:
        return self._source.tobytes()


def _in_memory(
    array: Array, dtype: ir.DataType, name: str | None, doc: str | None, properties: dict[str, str]
) -> ir.TensorProtocol:
    return ir.Tensor(array, dtype, name=name, doc_string=doc, metadata_props=properties)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _dims(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    """Yield a tensor's raw data, copying as little of it at a time as its kind allows."""
    if isinstance(tensor, FileTensor):
        for start in range(0, tensor.nbytes, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, tensor.nbytes - start)
            yield tensor.file.read(tensor.offset + start, size).data
    elif tensor.dtype.bitwidth < 8:
        yield tensor.tobytes()
    else:
        yield np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def elements_at(tensor: ir.TensorProtocol, indices: range) -> bytes:
    """Return a few elements of the flat tensor, without loading one that is on disk."""
    size = tensor.dtype.bitwidth // 8
    if isinstance(tensor, FileTensor) and size and tensor.nbytes > _READ_WHOLE_BYTES:
        return b"".join(tensor.file.read(tensor.offset + i * size, size).data for i in indices)
    return bytes(tensor.numpy().flat[list(indices)].tobytes())  # NumPy 2.0 takes no range


class ReadAhead:
    """Reads the next weight while the present one is worked on.

    It holds the arrays of those two, so that their `numpy()` reads nothing.
    """

    def __init__(self) -> None:
        self._present: Future[Array] | None = None
        self._next: Future[Array] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.advance(None)
        self._present = None

    def advance(self, upcoming: ir.TensorProtocol | None) -> None:
        """Wait for the last call's tensor, and start reading `upcoming`."""
        self._present, self._next = self._next, None
        if self._present is not None:
            self._present.exception()  # a failed read fails again for whoever uses the tensor
        if isinstance(upcoming, FileTensor) and upcoming.nbytes >= MIN_BYTES:
            self._next = in_background(upcoming.numpy)


def read_tensor(
    proto: onnx.TensorProto, file: SourceFile | None = None, folder: DataFolder | None = None
) -> ir.TensorProtocol:
    """Check a TensorProto and wrap it. If it is from a skeleton, `file` holds its weights."""
    dtype, dims = data_type(proto.data_type), tuple(proto.dims)
    if dtype == ir.DataType.UNDEFINED or any(dim < 0 for dim in dims):
        raise InvalidModel(
            f"Tensor {proto.name!r} has type {dtype} and shape {list(dims)}; a stored tensor "
            "needs a type and sizes of 0 or more. Export the model again."
        )
    tensor: ir.StringTensor | _OnDemandTensor
    if dtype == ir.DataType.STRING:
        _check_amount(proto, len(proto.string_data), math.prod(dims), "strings")
        tensor = ir.StringTensor(tuple(proto.string_data), shape=ir.Shape(dims))
    elif proto.data_location == onnx.TensorProto.EXTERNAL:
        tensor = _external(proto, dtype, dims, folder)
    elif proto.HasField("raw_data"):
        raw_data = proto.raw_data
        if file is not None and len(raw_data) > wire.SMALL:
            offset, size = wire.parse_placeholder(raw_data)
            tensor = FileTensor(dtype, dims, file, offset)
        else:
            tensor, size = ProtoTensor(dtype, dims, proto, compact=False), len(raw_data)
        _check_amount(proto, size, tensor.nbytes, "bytes")
    else:
        tensor = _typed(proto, dtype, dims)
    tensor.name = text(proto.name)
    tensor.doc_string = text(proto.doc_string) or None
    if proto.metadata_props:
        tensor.metadata_props.update(read_properties(proto.metadata_props))
    return tensor


def _typed(proto: onnx.TensorProto, dtype: ir.DataType, dims: tuple[int, ...]) -> ProtoTensor:
    tensor = ProtoTensor(dtype, dims, proto, compact=True)
    field = onnx.helper.tensor_dtype_to_field(dtype)
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        needed = 2 * tensor.size
    else:
        needed = tensor.nbytes if dtype.bitwidth in (2, 4) else tensor.size
    _check_amount(proto, len(getattr(proto, field)), needed, "values")
    if tensor.nbytes > wire.SMALL:
        tensor.compact = "int" in field and _encoded_size(proto, field) < tensor.nbytes
    return tensor


def _encoded_size(proto: onnx.TensorProto, field: str) -> int:
    alone = onnx.TensorProto()
    getattr(alone, field).MergeFrom(getattr(proto, field))
    return int(alone.ByteSize())


def _check_amount(proto: onnx.TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise InvalidModel(
            f"Tensor {proto.name!r} holds {found:,} {unit}, but its shape {list(proto.dims)} "
            f"needs {needed:,}. The model is damaged: download or export it again."
        )


def external_entries(proto: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.external_data}


def _external(
    proto: onnx.TensorProto, dtype: ir.DataType, dims: tuple[int, ...], folder: DataFolder | None
) -> FileTensor:
    entries = external_entries(proto)
    location = entries.get("location", "")
    if folder is None:
        raise InvalidModel(
            f"Tensor {proto.name!r} keeps its data in the external file {location!r}, and a "
            "ModelProto does not say in which folder. Pass the model's path instead."
        )
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0)
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise InvalidModel(
            f"Tensor {proto.name!r} has the external data entries {entries}; offset and length "
            "must be whole numbers of 0 or more. Export the model again."
        )
    file = folder.open(location)
    tensor = FileTensor(dtype, dims, file, offset)
    if 0 < length < tensor.nbytes:
        _check_amount(proto, length, tensor.nbytes, "bytes")
    if offset + tensor.nbytes > file.size:
        raise InvalidModel(
            f"External data {location!r} is too short: it has {file.size:,} bytes, and "
            f"tensor {proto.name!r} ends at byte {offset + tensor.nbytes:,}. "
            f"It is {sniff.describe(file.head()) or 'cut off. Download or copy it again.'}"
        )
    return tensor


class TensorSharer:
    """Makes read-only views of tensors: the same data, under a name of their own."""

    def __init__(self) -> None:
        self._folders: dict[Path, DataFolder] = {}

    @property
    def files(self) -> list[SourceFile]:
        return [file for folder in self._folders.values() for file in folder.files.values()]

    def share(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        view = self._view(tensor)
        view.name, view.doc_string = tensor.name, tensor.doc_string
        view.metadata_props.clear()
        view.metadata_props.update(tensor.metadata_props)
        return view

    def _view(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, FileTensor):
            return FileTensor(tensor.dtype, _dims(tensor), tensor.file, tensor.offset)
        if isinstance(tensor, ProtoTensor):
            return ProtoTensor(tensor.dtype, _dims(tensor), tensor.proto, tensor.compact)
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            return read_tensor(tensor.raw)
        if isinstance(tensor, ir.ExternalTensor):
            # onnx_ir.load gives no folder to tensors in functions: use that of the earlier ones.
            base = Path(tensor.base_dir or next(iter(self._folders), ""))
            if base not in self._folders:
                self._folders[base] = DataFolder(base)
            return read_tensor(ir.serde.serialize_tensor(tensor), folder=self._folders[base])
        if tensor.dtype == ir.DataType.STRING:
            return ir.StringTensor(strings(tensor), shape=ir.Shape(_dims(tensor)))
        return _SharedTensor(tensor)


def strings(tensor: ir.TensorProtocol) -> list[bytes]:
    items = tensor.string_data() if isinstance(tensor, ir.StringTensor) else tensor.numpy().flat
    return [item.encode() if isinstance(item, str) else bytes(item) for item in items]
