"""A model on its way through the passes, and the one function that runs and measures a pass."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.optimizer.snapshot import Snapshot, take_snapshot
from jitcore.passes.settings import apply_settings
from jitcore.passes.spec import Changes, Context, Model, PassSpec, Phase
from jitcore.report import PassReport
from jitcore.support.garbage import rare_collections

# Real models settle in three or four rounds. Every round leaves a valid model.
_MAX_ROUNDS = 16

_T = TypeVar("_T")
ModelT = TypeVar("ModelT", bound=Model)


@dataclass(frozen=True)
class Draft(Generic[_T]):
    """Passes change `model` in place, so a draft is out of date once a stage has taken it."""

    model: _T
    reports: Mapping[PassSpec, PassReport]
    """Every pass of the run, in order, with what it has done so far."""
    first: Snapshot
    last: Snapshot
    changes: Changes = field(default_factory=Changes)
    """Those of all the passes together."""
    editor: Editor | None = None
    """Kept from pass to pass for the shapes that it has inferred, as long as they hold."""

    @classmethod
    def start(cls, model: _T, passes: Sequence[PassSpec], snapshot: Snapshot) -> Self:
        return cls(model, {spec: PassReport(spec.name) for spec in passes}, snapshot, snapshot)

    @property
    def lossy(self) -> bool:
        return not all(report.precision_preserved for report in self.reports.values())

    def passes(self, phase: Phase) -> list[PassSpec]:
        return [spec for spec in self.reports if spec.phase is phase]

    def idle(self, spec: PassSpec, reason: str) -> Self:
        """Record why a pass did not run, unless it did in an earlier round."""
        if self.reports[spec].applied:
            return self
        return replace(self, reports={**self.reports, spec: self._unchanged(spec, reason)})

    def ran(self, spec: PassSpec, changes: Changes, after: Snapshot) -> Self:
        """Credit the pass with all that happened since the last snapshot, such as its search."""
        before = self.last
        old = self.reports[spec] if self.reports[spec].applied else self._unchanged(spec)
        nbytes = old.bytes_after + after.nbytes - before.nbytes
        nodes = old.nodes_after + len(after.nodes) - len(before.nodes)
        if changes.tensors is None:
            modified = after.modified_since(before)
            is_lossy = spec.lossy and after.differs_from(before)
        else:  # the nodes that decode a weight are no modifications of their own
            modified = sum(tensor.reason is None for tensor in changes.tensors)
            is_lossy = modified > 0
        report = replace(
            old,
            applied=True,
            bytes_after=nbytes,
            nodes_after=nodes,
            operations_removed=max(old.nodes_before - nodes, 0),
            operations_modified=old.operations_modified + modified,
            size_reduction_bytes=old.bytes_before - nbytes,
            precision_preserved=not is_lossy,
            seconds=old.seconds + after.taken_at - before.taken_at,
            rules=dict(Counter(old.rules) + changes.rules),
        )
        reports = {**self.reports, spec: report}
        return replace(self, reports=reports, last=after, changes=self.changes + changes)

    def _unchanged(self, spec: PassSpec, reason: str | None = None) -> PassReport:
        nbytes, nodes = self.last.nbytes, len(self.last.nodes)
        return PassReport(spec.name, False, reason, nbytes, nbytes, nodes, nodes)


def clean(model: ModelT, passes: Sequence[PassSpec], context: Context) -> Draft[ModelT]:
    """The clean stage: every pass that comes before compression."""
    draft = _settle(_begin(model, passes, context), context)
    for spec in draft.passes(Phase.ONCE):
        draft, changed = run_pass(spec, draft, context)
        if changed:
            draft = _settle(draft, context)
    return draft


def run_pass(spec: PassSpec, draft: Draft[ModelT], context: Context) -> tuple[Draft[ModelT], bool]:
    """Also returns whether the model changed."""
    model, before = draft.model, draft.last
    if reason := spec.why_idle(model, context.config):
        return draft.idle(spec, reason), False
    context.progress(spec.name, 0, 1)
    changes, editor = spec.run(model, context, draft.editor)
    context.progress(spec.name, 1, 1)
    # A direct edit may change the size in ways that a snapshot does not show, as metadata does.
    after = take_snapshot(model, changes.encoded, None if editor is None else before)
    draft = replace(draft.ran(spec, changes, after), editor=editor)
    return draft, after.differs_from(before)


@rare_collections()
def _begin(model: ModelT, passes: Sequence[PassSpec], context: Context) -> Draft[ModelT]:
    draft = Draft.start(model, passes, take_snapshot(model))
    if not isinstance(model, ir.Model) or context.config.level == 0:
        return draft
    editor, changes = apply_settings(model, context)
    if changes is not None:
        draft = replace(draft, changes=changes, last=take_snapshot(model))
    return replace(draft, editor=editor)


@rare_collections()
def _settle(draft: Draft[ModelT], context: Context) -> Draft[ModelT]:
    """Run the rewrites in turn, until all of them in a row have changed nothing."""
    rewrites, quiet = draft.passes(Phase.REWRITE), 0
    for spec in rewrites * _MAX_ROUNDS:
        draft, changed = run_pass(spec, draft, context)
        # A pass stops only when its own rules are done, so it counts as quiet afterwards.
        quiet = 1 if changed else quiet + 1
        if quiet == len(rewrites):
            break
    return draft
