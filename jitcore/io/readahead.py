"""Reading the next weight while the present one is worked on."""

from concurrent.futures import Future
from typing import Self

import onnx_ir as ir

from jitcore.io.background import MIN_BYTES, in_background
from jitcore.io.weights import Array, FileTensor


class ReadAhead:
    """Holds the arrays of two tensors at most. While it does, their `numpy()` reads nothing."""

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
