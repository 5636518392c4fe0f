"""Running passes in order on one model, and measuring each."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import onnx_ir as ir
from onnx import ModelProto

from jitcore.config import Config
from jitcore.errors import InvalidType, UnsupportedOperation
from jitcore.graph.editor import Editor
from jitcore.graph.interface import declare_output_shapes, drop_stale_annotations, fix_input_shapes
from jitcore.graph.operators import NEWEST_OPSET
from jitcore.graph.opsets import obstacle, raise_opset, runtime_gap
from jitcore.io.models import copy_model
from jitcore.memory import default_pool
from jitcore.optimizer.census import take_census
from jitcore.optimizer.sources import as_tensors
from jitcore.passes import Model, Pass
from jitcore.passes.builtin import BuiltinPass, GraphPass
from jitcore.passes.workspace import Workspace
from jitcore.report.data import PassReport
from jitcore.support.garbage import rare_collections

# Real models settle in three or four rounds. Every round leaves a valid model.
_MAX_ROUNDS = 16


def why_off(step: Pass, config: Config) -> str | None:
    """Why the settings keep a pass from running, whatever the model."""
    if step.name in config.skip:
        return "skipped"
    if isinstance(step, BuiltinPass):
        return step.why_off(config)
    if config.level == 0:
        return "needs level 1"
    return "preserve_precision is on" if step.lossy and config.preserve_precision else None


class Schedule:
    """One run of some passes over `model`, which it changes in place."""

    def __init__(
        self, model: Model, passes: Sequence[Pass], config: Config, workspace: Workspace
    ) -> None:
        self.model, self.workspace = model, workspace
        self.reports = {step.name: PassReport(step.name) for step in passes}
        self.first = self.last = take_census(model, workspace.encoded)
        self._passes, self._config = passes, config

    @property
    def lossy(self) -> bool:
        return not all(report.precision_preserved for report in self.reports.values())

    def run(self) -> None:
        self._prepare()
        self._settle()
        for step in self._passes:
            if isinstance(step, GraphPass):
                continue
            changed = self._run_pass(step)
            if changed and not isinstance(step, BuiltinPass):
                self._settle()
        if self.workspace.tensors:
            default_pool().trim()  # the runtime, which comes next, cannot reuse what it holds

    @rare_collections()
    def _prepare(self) -> None:
        """Apply the settings that belong to no pass."""
        model, config = self.model, self._config
        if not isinstance(model, ir.Model):
            if config.opset or config.input_shapes:
                raise UnsupportedOperation("A mapping has no graph, so no opset or input shapes.")
            return
        if config.level == 0:
            return
        fix_input_shapes(model, config.input_shapes)
        editor = self.workspace.editor(model)
        dropped = editor.opset <= NEWEST_OPSET and drop_stale_annotations(editor)
        if config.input_shapes:
            declare_output_shapes(editor)
        if config.opset is not None:
            self._raise_opset(editor, config.opset)
        editor.finish()
        if dropped or editor.names.renamed or config.input_shapes or config.opset is not None:
            self.last = take_census(model, {})

    def _raise_opset(self, editor: Editor, asked: int) -> None:
        """A model that no runtime loads helps nobody, so stop where onnxruntime's kernels do."""
        opset, gap = asked, runtime_gap(editor.model, asked)
        while runtime_gap(editor.model, opset):
            opset -= 1
        lowers = "jitcore only raises opsets" if asked < editor.opset else None
        if reason := lowers or obstacle(editor, opset):
            raise UnsupportedOperation(
                f"Cannot take the model from opset {editor.opset} to {asked}: {reason}. "
                "Leave opset out, or export the model in that opset."
            )
        if gap:
            self.workspace.note(f"The opset is {opset} and not {asked}: {gap}.")
        raise_opset(editor, opset)

    @rare_collections()
    def _settle(self) -> None:
        """Run the graph passes until all of them in a row have changed nothing."""
        steps = [step for step in self._passes if isinstance(step, GraphPass)]
        quiet = 0
        for step in steps * _MAX_ROUNDS:
            # A pass stops only when its own rules are done, so it counts as quiet afterwards.
            quiet = 1 if self._run_pass(step) else quiet + 1
            if quiet == len(steps):
                break

    def _run_pass(self, step: Pass) -> bool:
        config, workspace, report = self._config, self.workspace, self.reports[step.name]
        before, rules, tensors = self.last, workspace.rules.copy(), len(workspace.tensors)
        if not report.applied:
            report.bytes_before = report.bytes_after = before.nbytes
            report.nodes_before = report.nodes_after = len(before.nodes)
        if reason := why_off(step, config) or step.why_not(self.model, config):
            report.reason = None if report.applied else str(reason)
            return False
        workspace.progress(step.name, 0, 1)
        start = time.perf_counter()
        if isinstance(step, BuiltinPass):
            step.execute(self.model, config, workspace)
        else:
            self._run_user_pass(step)
        report.seconds += time.perf_counter() - start
        workspace.progress(step.name, 1, 1)

        # The census does not see all that a user's pass may change, such as metadata.
        trusted = before if isinstance(step, BuiltinPass) else None
        after = self.last = take_census(self.model, workspace.encoded, trusted)
        changed = after.differs_from(before)
        report.applied, report.reason = True, None
        report.bytes_after += after.nbytes - before.nbytes
        report.nodes_after += len(after.nodes) - len(before.nodes)
        report.size_reduction_bytes = report.bytes_before - report.bytes_after
        report.operations_removed = max(report.nodes_before - report.nodes_after, 0)
        report.rules = dict(Counter(report.rules) + (workspace.rules - rules))
        if isinstance(step, BuiltinPass) and step.lossy:
            compressed = sum(tensor.reason is None for tensor in workspace.tensors[tensors:])
            report.operations_modified, report.precision_preserved = compressed, not compressed
        else:
            report.operations_modified += after.modified_since(before)
            report.precision_preserved = not (step.lossy and changed)
        return changed

    def _run_user_pass(self, step: Pass) -> None:
        model = self.model
        if step.lossy and isinstance(model, ir.Model):
            self.workspace.keep_exact(model)
        try:
            returned = cast(Callable[..., object], step.run)(model, self._config)
            if returned is not model and isinstance(returned, ir.Model | ModelProto | Mapping):
                raise InvalidType("run() returned a new model. It must change its own in place.")
            if isinstance(model, ir.Model):
                model.graph.sort()
                copy_model(model)  # for its checks: a dangling input, say
                self.workspace.forget_graph()
            else:
                model.update(as_tensors(model, copy=False))
        except Exception as error:
            error.add_note(f"This happened in the pass {step.name!r}.")
            raise
