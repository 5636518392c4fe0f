"""`Runtime`: the installed onnxruntime, and how it is to run models."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jitcore.runtime.library import RunError, onnxruntime
from jitcore.runtime.limits import Limits
from jitcore.runtime.local import SessionSpec
from jitcore.runtime.session import Session

_CPU = "CPUExecutionProvider"
_USUAL_LIMITS = Limits()
_OLDEST_OPSET = 7


@dataclass(frozen=True)
class Runtime:
    """The installed onnxruntime with one execution provider. Every session comes from here.

    `threads` is the number within an operator; None takes all the cores that this process may use.
    """

    provider: str = _CPU
    threads: int | None = None

    def session(
        self,
        model: bytes | Path,
        *,
        optimize: bool = True,
        weights: Mapping[str, np.ndarray] | None = None,
        limits: Limits = _USUAL_LIMITS,
        in_process: bool = False,
    ) -> Session:
        """Load a model, for a `with` block. Raises RunError.

        `optimize` switches onnxruntime's own graph rewrites. `weights` replaces initializers of the
        main graph by arrays of the same shape and type. `in_process` does without a worker, and so
        without `limits`: it is for work that can neither crash nor take long.
        """
        source = model if isinstance(model, bytes) else Path(model).absolute()
        spec = SessionSpec(source, self.provider, self.threads, optimize, dict(weights or {}))
        return Session(spec, limits, in_process)

    @property
    def device(self) -> str:
        """Where models run, in words."""
        return "the CPU" if self.provider == _CPU else f"its {self.provider}"

    @property
    def version(self) -> str | None:
        """None when onnxruntime is not installed."""
        try:
            return str(onnxruntime().__version__)
        except RunError:
            return None

    @property
    def available_providers(self) -> list[str]:
        return [] if self.version is None else list(onnxruntime().get_available_providers())

    @property
    def max_opset(self) -> int | None:
        """The newest opset of the standard domain that loads; None without onnxruntime."""
        return None if self.version is None else _probe_max_opset()


@functools.cache
def _probe_max_opset() -> int | None:
    import onnx
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), _OLDEST_OPSET - 1, -1):
        imports = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, opset_imports=imports, ir_version=7).SerializeToString()
        try:
            with Runtime(threads=1).session(model, optimize=False, in_process=True):
                return opset
        except RunError:
            continue
    return None
