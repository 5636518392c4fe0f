"""The five built-in passes."""

import functools
from abc import abstractmethod

import onnx_ir as ir

from jitcore import runtime
from jitcore.compress import compress_mapping, compress_weights
from jitcore.compress.graphs import check_formats, raise_opset_for
from jitcore.config import TARGETS, Config
from jitcore.errors import UnsupportedOperation
from jitcore.graph.editor import Editor
from jitcore.graph.engine import RuleSet
from jitcore.graph.inlining import can_inline, inline_functions
from jitcore.graph.nodes import opset_of
from jitcore.graph.operators import NEWEST_OPSET, OLDEST_OPSET
from jitcore.graph.opsets import obstacle, raise_opset
from jitcore.passes import rules
from jitcore.passes.base import Model, Pass
from jitcore.passes.rules.duplicates import merge_duplicates
from jitcore.passes.unused import remove_unused
from jitcore.passes.workspace import Tuning, Workspace


class BuiltinPass(Pass):
    """A pass with a switch in Config, and a share in the run's workspace."""

    level = 1
    """The lowest level at which it runs."""

    def why_off(self, config: Config) -> str | None:
        if not getattr(config, self.name):
            return "switched off"
        return f"needs level {self.level}" if config.level < self.level else None

    def why_not(self, model: Model, config: Config) -> str | None:
        return self.why_off(config) or self.why_unfit(model)

    def why_unfit(self, model: Model) -> str | None:
        opset = opset_of(model) if isinstance(model, ir.Model) else 0
        if opset > NEWEST_OPSET:
            return f"opset {opset} is newer than the installed onnx knows ({NEWEST_OPSET})"
        return f"opset {opset} is older than {OLDEST_OPSET}" if 0 < opset < OLDEST_OPSET else None

    def run(self, model: Model, config: Config) -> None:
        self.execute(model, config, Workspace())

    @abstractmethod
    def execute(self, model: Model, config: Config, workspace: Workspace) -> None: ...


class GraphPass(BuiltinPass):
    rule_set: RuleSet

    def why_unfit(self, model: Model) -> str | None:
        return super().why_unfit(model) if isinstance(model, ir.Model) else "a mapping has no graph"

    def execute(self, model: Model, config: Config, workspace: Workspace) -> None:
        assert isinstance(model, ir.Model)
        editor = workspace.editor(model)
        self.rewrite(editor, config, workspace)
        editor.finish()

    def rewrite(self, editor: Editor, config: Config, workspace: Workspace) -> None:
        workspace.rules += self.rule_set.apply(editor, workspace.disabled_rules)


class ConstantFolding(GraphPass):
    name, impact, rule_set = "constant_folding", "low", rules.FOLDING
    description = "Computes ahead of time what does not depend on the input"

    def rewrite(self, editor: Editor, config: Config, workspace: Workspace) -> None:
        if runtime.version() is None:
            workspace.note("Without onnxruntime, only basic operators were folded.")
        if editor.model.functions and not can_inline(editor.model):
            workspace.note("The model's functions are too large or too deep to inline, and stay.")
        elif inline_functions.__name__ not in workspace.disabled_rules:
            workspace.rules[inline_functions.__name__] += inline_functions(editor)
        super().rewrite(editor, config, workspace)


class DeadCodeElimination(GraphPass):
    name, impact, rule_set = "dead_code_elimination", "medium", rules.DEAD_CODE
    description = "Removes what is unused, does nothing, or is computed or stored twice"

    def rewrite(self, editor: Editor, config: Config, workspace: Workspace) -> None:
        remove_unused(editor)
        super().rewrite(editor, config, workspace)


class OperatorFusion(GraphPass):
    name, impact, rule_set, level = "operator_fusion", "high", rules.FUSION, 2
    description = "Merges neighbouring operators, and writes fused ones such as Attention"

    def rewrite(self, editor: Editor, config: Config, workspace: Workspace) -> None:
        """At level 3 the opset is raised, but only as far as a rule that matched needs."""
        target = TARGETS[config.target]
        editor.shunned = target.slow_operators
        super().rewrite(editor, config, workspace)
        if config.level < 3 or config.opset is not None:
            return
        for opset in sorted(editor.wanted_opsets, reverse=True):
            if editor.opset < opset <= target.max_opset and not obstacle(editor, opset):
                workspace.note(f"Fusion raised the opset from {editor.opset} to {opset}.")
                raise_opset(editor, opset)
                super().rewrite(editor, config, workspace)


class LayoutOptimization(GraphPass):
    name, impact, rule_set, level = "layout_optimization", "high", rules.LAYOUT, 2
    description = "Moves Transposes until they cancel, or folds them into layers"


class WeightCompression(BuiltinPass):
    name, impact, lossy = "weight_compression", "critical", True
    description = "Stores weights in 2 to 16 bits, as integers or small floats"

    def why_off(self, config: Config) -> str | None:
        precise = "preserve_precision is on" if config.preserve_precision else None
        return super().why_off(config) or precise

    def execute(self, model: Model, config: Config, workspace: Workspace) -> None:
        if isinstance(model, ir.Model):
            self._on_graph(model, config, workspace)
            return
        progress = functools.partial(workspace.progress, self.name)
        if not model:
            raise UnsupportedOperation("The mapping is empty, so there is nothing to compress.")
        for record, rounded in compress_mapping(model, config, progress):
            workspace.tensors.append(record)
            if rounded is not None:
                workspace.encoded[record.name] = rounded

    def _on_graph(self, model: ir.Model, config: Config, workspace: Workspace) -> None:
        editor = workspace.editor(model)
        inline_functions(editor)  # a weight's readers may be inside one
        editor.finish()
        check_formats(editor, config)
        tuning = workspace.tune(model, config, workspace) if workspace.tune else Tuning(config)
        workspace.tuning, old = tuning, editor.opset
        raise_opset_for(editor, tuning.config)
        if editor.opset > old:
            workspace.note(f"Compression raised the opset from {old} to {editor.opset}.")
            self._use_new_opset(editor, config, workspace)
        editor.finish()
        workspace.keep_exact(model)
        progress = functools.partial(workspace.progress, self.name)
        workspace.tensors += compress_weights(
            editor, tuning.config, tuning.rounder, tuning.grids, progress
        )
        if _is_on(OperatorFusion(), config):  # a decoder may move only axes of 1
            workspace.rules += rules.RESHAPES.apply(editor, workspace.disabled_rules)
        if config.dead_code_elimination:
            merge_duplicates(editor)  # many weights have decoders with steps in common
        editor.finish()

    def _use_new_opset(self, editor: Editor, config: Config, workspace: Workspace) -> None:
        """Leave nothing for a second run to find."""
        if _is_on(ConstantFolding(), config):
            workspace.rules += rules.SHAPE_CHAINS.apply(editor, workspace.disabled_rules)
        wanted = any(opset <= editor.opset for opset in editor.wanted_opsets)
        if wanted and _is_on(OperatorFusion(), config):
            workspace.rules += rules.SPARING_WEIGHTS.apply(editor, workspace.disabled_rules)
        if _is_on(cleaning := DeadCodeElimination(), config):
            cleaning.rewrite(editor, config, workspace)


def _is_on(step: BuiltinPass, config: Config) -> bool:
    return step.name not in config.skip and not step.why_off(config)


GRAPH_PASSES = (ConstantFolding(), DeadCodeElimination(), OperatorFusion(), LayoutOptimization())
WEIGHT_COMPRESSION = WeightCompression()
