"""A model in onnxruntime, in a worker process, so that a crash or a hang is only an error."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from jitcore.runtime.library import RunError, onnxruntime
from jitcore.runtime.limits import Limits
from jitcore.runtime.local import LoadedModel, SessionSpec
from jitcore.runtime.workers import Worker, claim_worker


class Session:
    """A loaded model, from `Runtime.session`.

    Loading and running raise RunError, or the Fault that ended the worker; the next run then loads
    the model again. Where no process can be started the model runs in this one, unless its memory
    is limited.
    """

    def __init__(self, spec: SessionSpec, limits: Limits, in_process: bool) -> None:
        onnxruntime()
        self.seconds = 0.0
        """What the last run took inside onnxruntime, without the transfer to and from a worker."""
        self._spec, self._limits, self._in_process = spec, limits, in_process
        self._lock = threading.Lock()
        self._host: Worker | LoadedModel | None = None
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
            if host is None or (isinstance(host, Worker) and not host.is_alive):
                host = self._load()
            if isinstance(host, Worker):
                outputs, self.seconds = self._ask(host, "run", dict(feed))
            else:
                outputs, self.seconds = host.run(feed)
            return dict(outputs)

    def close(self) -> None:
        self._host = None
        self._release()

    def _load(self) -> Worker | LoadedModel:
        self.close()
        if self._in_process or (worker := claim_worker()) is None:
            if self._limits.memory_bytes is not None:
                raise RunError("no process can be started for onnxruntime")
            self._host = LoadedModel(self._spec)
            return self._host
        self._release = release = weakref.finalize(self, worker.release)
        release.atexit = False
        try:
            self._ask(worker, "load", self._spec, self._limits.memory_bytes)
        except BaseException:
            release()
            raise
        self._host = worker
        return worker

    def _ask(self, worker: Worker, *request: object) -> Any:
        # The full limit needs the model's size, so it is worked out only once the least has passed.
        limits, model = self._limits, self._spec.model
        return worker.ask(request, limits.seconds(None), lambda: limits.seconds(model))
