"""The calibrate stage: what the samples say about each layer's input.

Calibration sees one part of the samples, and the search measures on the other part.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from jitcore.compress.activations import find_grids
from jitcore.compress.calibration import calibrate as gather_statistics
from jitcore.compress.planning import WeightPlan, fit_plans
from jitcore.compress.rounder import Rounder
from jitcore.config import Config, needs_samples
from jitcore.errors import UnsupportedOperation
from jitcore.findings import Finding
from jitcore.findings.run import RunNote
from jitcore.graph.editor import Editor
from jitcore.io.atomic import reporting, staging_folder
from jitcore.passes.spec import Context, Recipe
from jitcore.runtime import Fault, RunError
from jitcore.samples import Samples
from jitcore.search.choices import Trial
from jitcore.search.reference import Reference, run_reference
from jitcore.support.progress import Progress


@dataclass(frozen=True)
class Problem:
    """All that a search needs. The editor's model is only read and copied."""

    editor: Editor
    plans: Mapping[str, WeightPlan]
    recipe: Recipe
    """The user's settings, with the statistics and ranges that calibration found."""
    reference: Reference
    held_out: bool
    """Whether the reference's samples are other ones than calibration saw."""
    progress: Progress


@dataclass(frozen=True)
class Decision:
    """How the weights are to be compressed. Without a recipe, as the settings say."""

    recipe: Recipe | None = None
    held_out: Samples | None = None
    """The samples that calibration did not see, if there were enough to set some aside."""
    trials: tuple[Trial, ...] = ()
    notes: tuple[Finding, ...] = ()


@contextmanager
def calibrate_graph(
    model: ir.Model, exact: ir.Model, samples: Samples, context: Context
) -> Iterator[Problem | Decision]:
    """Calibrate `model`, to be measured against `exact`. The statistics are on disk while open.

    With no weight to choose for, or no way to run the model, the decision is made already.
    """
    with staging_folder(None, context.scratch_folder) as folder:
        try:
            outcome = _problem(model, exact, samples, folder, context) or Decision()
        except RunError as error:
            outcome = without_samples(error, context.config)
        yield outcome


def without_samples(error: RunError, config: Config) -> Decision:
    """Go on without the samples, as the model failed on them. Raises if the settings need them."""
    if needs_samples(config):
        remedy = f"; {error.remedy}" if isinstance(error, Fault) else ""
        raise UnsupportedOperation(
            f"These settings need to run the model on the samples, which failed: {error}{remedy}"
        ) from error
    return Decision(notes=(RunNote.CALIBRATION_FAILED(cause=str(error)),))


def _problem(
    model: ir.Model, exact: ir.Model, samples: Samples, folder: Path, context: Context
) -> Problem | None:
    config, editor = context.config, context.new_editor(model)
    if not (plans := fit_plans(editor, config)):
        return None
    parts = samples.split(model)
    seen, unseen = parts or (samples, samples)
    reference = run_reference(context.new_editor(exact), unseen, config)

    # A saved plan is a set of overrides. Its replay must calibrate the same weights as the search
    # did, or the statistics differ.
    unplanned = dataclasses.replace(config, overrides={})
    watched = list((fit_plans(editor, unplanned) if config.overrides else plans).values())
    statistics = None
    is_coarse = any(plan.scheme.bits <= 8 for plan in plans.values())  # 16 bits leave no error
    if parts and reference.measurable and is_coarse:
        progress = functools.partial(context.progress, "calibration")
        with reporting(folder.parent):
            statistics = gather_statistics(editor, watched, seen.batches, folder, progress)
    grids = find_grids(editor, [*watched, *plans.values()], seen.batches)
    recipe = Recipe(config, Rounder(statistics, cache={}), grids)
    return Problem(editor, plans, recipe, reference, parts is not None, context.progress)
