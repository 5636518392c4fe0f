"""Python values through a pipe between jitcore and its own worker.

A message is a pickle followed by the raw memory of its arrays, so that neither side copies them.
multiprocessing.connection would: it gathers each message in a buffer of its own.
"""

import pickle
import struct
from typing import IO, Any, cast

import numpy as np

GREETING = b"jitcore's worker is ready\n"
"""A worker's first line. Anything before it was printed while Python started, and is skipped."""

_COUNT = struct.Struct("Q")

Packed = list[bytes | memoryview]


def pack(value: object) -> Packed:
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    sizes = [len(body), *map(len, arrays)]
    return [struct.pack(f"{len(sizes) + 1}Q", len(sizes), *sizes), body, *arrays]


def send(pipe: IO[bytes], message: Packed) -> None:
    for part in message:
        rest = memoryview(part)
        while rest:
            rest = rest[pipe.write(rest) :]


def receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError when the other side is gone."""
    (count,) = _COUNT.unpack(_read(pipe, _COUNT.size))
    sizes = struct.unpack(f"{count}Q", _read(pipe, count * _COUNT.size))
    body, *arrays = [_read(pipe, size) for size in sizes]
    return pickle.loads(body, buffers=arrays)


def _read(pipe: IO[bytes], size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest:
        if not (count := cast(Any, pipe).readinto(rest)):
            raise EOFError
        rest = rest[count:]
    return whole
