"""A model in onnxruntime, in a worker process, so that a crash or a hang is only an error."""

import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jitcore.runtime.library import RunError, onnxruntime
from jitcore.runtime.limits import Limits
from jitcore.runtime.local import LocalSession
from jitcore.runtime.workers import Worker, claim_worker

_USUAL = Limits()


class Session:
    """A model loaded on the CPU provider, until `close` or the end of this object.

    `optimize` switches onnxruntime's own graph rewrites. `weights` replaces initializers of the
    main graph by arrays of the same shape and NumPy type. Loading and running raise RunError, or
    the Fault that ended the worker; the next run then loads the model again.

    Where no process can be started the model runs in this one, unless its memory is limited.
    """

    def __init__(
        self,
        model: bytes | Path,
        *,
        provider: str = "CPUExecutionProvider",
        in_process: bool = False,
        optimize: bool = True,
        threads: int | None = None,
        weights: Mapping[str, np.ndarray] | None = None,
        limits: Limits = _USUAL,
    ) -> None:
        onnxruntime()
        self.seconds = 0.0
        """What the last run took inside onnxruntime, without the way there and back."""
        self._model = model if isinstance(model, bytes) else Path(model).absolute()
        self._options: dict[str, Any] = {
            "provider": provider,
            "optimize": optimize,
            "threads": threads,
            "weights": dict(weights or {}),
        }
        self._limits, self._in_process = limits, in_process
        self._lock = threading.Lock()
        self._host: Worker | LocalSession | None = None
        self._release: Callable[[], object] = lambda: None
        self._load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return every output by name: an array, a list, a dict, or None for an empty optional."""
        with self._lock:
            host = self._host
            if host is None or (isinstance(host, Worker) and not host.is_living):
                host = self._load()
            if isinstance(host, Worker):
                outputs, self.seconds = self._ask(host, "run", dict(feed))
            else:
                outputs, self.seconds = host.timed_run(feed)
            return dict(outputs)

    def close(self) -> None:
        self._host = None
        self._release()

    def _load(self) -> Worker | LocalSession:
        self.close()
        if self._in_process or (worker := claim_worker()) is None:
            if self._limits.memory_bytes is not None:
                raise RunError("no process can be started for onnxruntime")
            self._host = LocalSession(self._model, **self._options)
            return self._host
        self._release = release = weakref.finalize(self, worker.release)
        release.atexit = False
        try:
            self._ask(worker, "load", self._model, self._options, self._limits.memory_bytes)
        except BaseException:
            release()
            raise
        self._host = worker
        return worker

    def _ask(self, worker: Worker, *request: object) -> Any:
        # Finding a model's size means reading it, which can wait until the model is slow.
        limits, model = self._limits, self._model
        return worker.ask(request, limits.seconds(None), lambda: limits.seconds(model))
