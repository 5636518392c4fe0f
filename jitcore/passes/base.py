"""What a pass is."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx_ir as ir

from jitcore.config import Config

if TYPE_CHECKING:
    from jitcore.optimizer import Result

Model: TypeAlias = ir.Model | dict[str, Any]
"""What a pass works on: a graph, or named arrays."""

IMPACTS = ("low", "medium", "high", "critical")


class Pass(ABC):
    """One step of the optimizer. Subclass it, set `name`, and write `run`.

    The pipeline measures what a pass did, and verifies the result. A pass that changes results by
    more than rounding must set `lossy`.
    """

    name: str
    description: str = ""
    impact: str = "low"
    """What to expect of it: low, medium, high or critical."""
    lossy: bool = False

    def why_not(self, model: Any, config: Config) -> str | None:
        """Return None if the pass applies, or else the reason that it does not.

        `model` is an `onnx_ir.Model` or a dict of arrays, and must not be changed here.
        """
        return None

    @abstractmethod
    def run(self, model: Any, config: Config) -> None:
        """Change `model`, the pipeline's own copy, in place."""

    def apply(self, model: Any, config: Config | None = None, **options: Any) -> "Result":
        """Run this pass alone, and return a Result. `options` are those of `jitcore.optimize`.

        Raises UnsupportedOperation if the pass is switched on and does not apply to the model.
        """
        from jitcore.optimizer import apply_pass  # the pipeline is built on this module

        return apply_pass(self, model, config, **options)

    def __repr__(self) -> str:
        return f"<pass {getattr(self, 'name', type(self).__name__)}>"
