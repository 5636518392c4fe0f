"""What the built-in passes share during one run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from jitcore.compress import TensorReport
from jitcore.graph.editor import Editor
from jitcore.io.models import copy_model
from jitcore.quant import QuantizedTensor

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done, and the steps in all."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The library is silent unless asked."""


@dataclass
class Workspace:
    progress: Progress = no_progress
    disabled_rules: frozenset[str] = frozenset()
    rules: Counter[str] = field(default_factory=Counter)
    """How often each rule fired."""
    notes: list[str] = field(default_factory=list)
    tensors: list[TensorReport] = field(default_factory=list)
    encoded: dict[str, QuantizedTensor] = field(default_factory=dict)
    """A mapping's compressed tensors."""
    exact: ir.Model | None = None
    """The graph before the first lossy change, so that rounding cannot hide a fault in it."""
    _editor: Editor | None = None

    def editor(self, model: ir.Model) -> Editor:
        if self._editor is None:
            self._editor = Editor(model)
        return self._editor

    def forget_graph(self) -> None:
        """Call after the graph was changed behind the editor's back."""
        self._editor = None

    def keep_exact(self, model: ir.Model) -> None:
        if self.exact is None:
            self.exact = copy_model(model)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
