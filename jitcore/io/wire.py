"""Just enough of protobuf's wire format to keep weights out of the protobuf library.

A *skeleton* is a serialized model in which each large `raw_data` is a placeholder that holds two
numbers. Reading cuts the weights out of a file, and writing splices them back in. A placeholder is
itself one byte longer than `SMALL`, so length alone tells it from real data, and no message of
`SMALL` bytes or fewer has to be opened.
"""

import mmap
import struct
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

SMALL = 1024

Buffer = bytes | mmap.mmap

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DATA_TYPE, _RAW_DATA = 2, 9
_FLOAT_FIELDS = {4: b"\x01", 10: b"\x0b"}  # float_data and double_data, with their data types
_MAX_DEPTH = 100  # the protobuf library's own limit
_PLACEHOLDER = struct.Struct(f"<QQ{SMALL + 1 - 16}x")

# The fields that lead from each message of onnx.proto towards dense tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class WireError(Exception):
    """The bytes are not a protobuf message."""


class CutOff(WireError):
    """A field runs past the end of the bytes."""


class Gap(NamedTuple):
    """Weight bytes that live elsewhere: at an offset in a file, or at an index in a list."""

    where: int
    size: int


Piece = bytes | Gap


def placeholder(where: int, size: int) -> bytes:
    return _PLACEHOLDER.pack(where, size)


def parse_placeholder(raw_data: bytes) -> Gap:
    return Gap(*_PLACEHOLDER.unpack(raw_data))


def cut_weights(model: Buffer, passed: Callable[[int], None] = lambda _: None) -> bytes:
    """Return the skeleton of a serialized model; its placeholders hold offsets into `model`.

    `passed` is told where each weight ends.
    """

    def cut(start: int, end: int) -> bytes:
        passed(end)
        return placeholder(start, end - start)

    pieces = _Rewriter(model, cut).model()
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))


def open_gaps(skeleton: bytes) -> list[Piece]:
    """Return the pieces of the full model in order, with a gap for each placeholder."""
    return _Rewriter(skeleton, lambda start, end: parse_placeholder(skeleton[start:end])).model()


def total_size(pieces: list[Piece]) -> int:
    return sum(piece.size if isinstance(piece, Gap) else len(piece) for piece in pieces)


class _Field(NamedTuple):
    number: int
    tag_start: int
    start: int
    end: int


class _Rewriter:
    """Swaps each large `raw_data` for `replace(start, end)`, and corrects the enclosing lengths."""

    def __init__(self, data: Buffer, replace: Callable[[int, int], Piece]) -> None:
        self._data = data
        self._replace = replace

    def model(self) -> list[Piece]:
        return self._message("model", 0, len(self._data), depth=0) or [self._data[:]]

    def _message(self, name: str, start: int, end: int, depth: int) -> list[Piece]:
        """Return the message in pieces, or none if it stays as it is."""
        if depth > _MAX_DEPTH:
            raise WireError(f"messages are nested more than {_MAX_DEPTH} deep")
        pieces: list[Piece] = []
        copied = start
        for field in self._fields(start, end, _CHILDREN.get(name)):
            if field.end - field.start <= SMALL:
                continue
            number = field.number
            if name == "tensor":
                if number != _RAW_DATA and not self._is_raw_floats(field, start, end):
                    continue
                number, inner = _RAW_DATA, [self._replace(field.start, field.end)]
            else:
                child = _CHILDREN[name].get(number)
                inner = self._message(child, field.start, field.end, depth + 1) if child else []
                if not inner:
                    continue
            header = _varint(number << 3 | _DELIMITED) + _varint(total_size(inner))
            pieces += [self._data[copied : field.tag_start] + header, *inner]
            copied = field.end
        return [*pieces, self._data[copied:end]] if pieces else []

    def _is_raw_floats(self, field: _Field, start: int, end: int) -> bool:
        """A float tensor's one packed list of floats, as older exporters write, is `raw_data`."""
        if field.number not in _FLOAT_FIELDS:
            return False
        fields = list(self._fields(start, end))
        types = [self._data[f.start : f.end] for f in fields if f.number == _DATA_TYPE]
        lists = sum(f.number in (field.number, _RAW_DATA) for f in fields)
        return types == [_FLOAT_FIELDS[field.number]] and lists == 1

    def _skip(self, position: int, end: int, wanted: Container[int]) -> int:
        """Hurry past plain short fields, which most are, but not past a large wanted one."""
        data = self._data
        while position + 3 <= end:
            tag, size, start = data[position], data[position + 1], position + 2
            if size >= 0x80:
                size, start = size & 0x7F | data[start] << 7, start + 1
            is_plain = 8 <= tag < 0x80 and tag & 7 == _DELIMITED and size < 1 << 14
            if not is_plain or start + size > end or (size > SMALL and tag >> 3 in wanted):
                break
            position = start + size
        return position

    def _fields(
        self, position: int, end: int, wanted: Container[int] | None = None
    ) -> Iterator[_Field]:
        """Every field; with `wanted`, at least the large ones that have these numbers."""
        while (position := self._skip(position, end, wanted) if wanted else position) < end:
            tag, start = self._varint_at(position)
            number, kind = tag >> 3, tag & 7
            if number == 0:
                raise WireError(f"field number 0 at byte {position}")
            if kind == _DELIMITED:
                size, start = self._varint_at(start)
                stop = start + size
            elif kind == _VARINT:
                stop = self._varint_at(start)[1]
            elif kind in (_FIXED32, _FIXED64):
                stop = start + (4 if kind == _FIXED32 else 8)
            else:
                raise WireError(f"unknown wire type at byte {position}")
            if stop > len(self._data):
                raise CutOff(f"it has {len(self._data):,} bytes of at least {stop:,}")
            if stop > end:
                raise WireError(f"the field at byte {position} overruns its message")
            yield _Field(number, position, start, stop)
            position = stop

    def _varint_at(self, position: int) -> tuple[int, int]:
        value = shift = 0
        while shift < 70:
            if position >= len(self._data):
                raise CutOff("it ends in the middle of a field")
            byte = self._data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
            shift += 7
        raise WireError(f"overlong number before byte {position}")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
