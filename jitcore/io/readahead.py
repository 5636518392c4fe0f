"""Reading the next weight while the present one is worked on."""

import contextvars
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Self

import onnx_ir as ir

from jitcore.io.weights import Array, FileTensor

_FEWEST_BYTES = 1 << 20  # a smaller read is over before a thread has woken


class ReadAhead:
    """Holds the arrays of two tensors at most. While it does, their `numpy()` reads nothing."""

    def __init__(self) -> None:
        self._reader = ThreadPoolExecutor(1, "jitcore-read")
        self._present: Future[Array] | None = None
        self._next: Future[Array] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._reader.shutdown()
        self._present = self._next = None

    def advance(self, upcoming: ir.TensorProtocol | None) -> None:
        """Wait for the tensor that was announced last, and start on `upcoming`."""
        self._present, self._next = self._next, None
        if self._present is not None:
            self._present.exception()  # whoever uses the tensor meets the error again
        if isinstance(upcoming, FileTensor) and upcoming.nbytes >= _FEWEST_BYTES:
            with suppress(RuntimeError):  # no thread can start
                # The context carries NumPy's allocator.
                self._next = self._reader.submit(contextvars.copy_context().run, upcoming.numpy)
