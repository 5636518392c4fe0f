"""What the built-in passes share during one run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from jitcore.compress import TensorReport
from jitcore.compress.activations import Grid
from jitcore.compress.mappings import Stored
from jitcore.compress.rounder import Rounder
from jitcore.config import Config
from jitcore.graph.editor import Editor
from jitcore.io.models import copy_model
from jitcore.support.progress import Progress as Progress
from jitcore.support.progress import no_progress as no_progress
from jitcore.verify import Samples


@dataclass(frozen=True)
class Trial:
    """A compressed model that was built and measured on the way to the result."""

    bytes: int
    error: float


@dataclass(frozen=True)
class Tuning:
    """What was learned from samples."""

    config: Config
    """Settings that need no search."""
    rounder: Rounder = field(default_factory=Rounder)
    grids: Mapping[str, Grid] = field(default_factory=dict)
    held_out: Samples | None = None
    """The samples that calibration did not see."""
    trials: Sequence[Trial] = ()


@dataclass
class Workspace:
    progress: Progress = no_progress
    disabled_rules: frozenset[str] = frozenset()
    tune: Callable[[ir.Model, Config, "Workspace"], Tuning] | None = None
    """Set when there are samples."""
    tuning: Tuning | None = None
    rules: Counter[str] = field(default_factory=Counter)
    """How often each rule fired."""
    notes: list[str] = field(default_factory=list)
    tensors: list[TensorReport] = field(default_factory=list)
    encoded: dict[str, Stored] = field(default_factory=dict)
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
