"""The one place where a Report is built, for graphs, mappings and checkpoints alike."""

from typing import Any

import onnx_ir as ir

from jitcore.findings.run import RunNote
from jitcore.graph.stored import bytes_by_type, stored_tensors
from jitcore.optimizer.advice import advice
from jitcore.optimizer.draft import Draft
from jitcore.optimizer.stages import Checks
from jitcore.passes.spec import Context
from jitcore.report import Report
from jitcore.search import Decision


def build_report(
    draft: Draft[Any],
    bytes_before: int,
    bytes_after: int,
    checks: Checks,
    decision: Decision,
    context: Context,
) -> Report:
    passes, config, recipe = list(draft.reports.values()), context.config, decision.recipe
    stored = stored_tensors(draft.model) if isinstance(draft.model, ir.Model) else ()
    left_out = [RunNote.RULE_LEFT_OUT(rule=rule, cause=why) for rule, why in context.faults.items()]
    return Report(
        bytes_before=bytes_before,
        bytes_after=bytes_after,
        nodes_before=len(draft.first.nodes),
        nodes_after=len(draft.last.nodes),
        applied_passes=[item.name for item in passes if item.applied],
        operations_removed=sum(item.operations_removed for item in passes),
        operations_modified=sum(item.operations_modified for item in passes),
        size_reduction_bytes=bytes_before - bytes_after,
        precision_preserved=not draft.lossy,
        speedup=checks.latency.speedup if checks.latency else None,
        latency=checks.latency,
        verification=checks.verification,
        passes=passes,
        tensors=list(draft.changes.tensors or ()),
        notes=[*draft.changes.notes, *checks.notes, *left_out, *advice(draft, config)],
        config=config,
        plan=recipe.config if recipe and recipe.config != config else None,
        trials=list(decision.trials),
        rules_left_out=context.faults,
        operators_before=draft.first.operators(),
        operators_after=draft.last.operators(),
        bytes_by_type=bytes_by_type(stored),
    )
