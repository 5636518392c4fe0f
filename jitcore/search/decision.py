"""The search stage: a policy chooses among the candidates, with the evaluator's measurements."""

import dataclasses
import time
from dataclasses import dataclass

from jitcore.config import Config
from jitcore.findings import Finding
from jitcore.findings.run import RunNote
from jitcore.passes.spec import Context, Recipe
from jitcore.runtime import RunError
from jitcore.samples import Samples
from jitcore.search.budget import smallest_within_budget
from jitcore.search.calibration import Calibrated, Problem, without_samples
from jitcore.search.candidates import GraphCandidates
from jitcore.search.choices import Policy, Trial
from jitcore.search.evaluator import Evaluator
from jitcore.search.requested import as_requested
from jitcore.support.progress import Progress


@dataclass(frozen=True)
class Decision:
    recipe: Recipe | None = None
    """None where nothing was searched, so that the settings are followed as they are."""
    held_out: Samples | None = None
    """The samples that calibration did not see, if there were enough to set some aside."""
    trials: tuple[Trial, ...] = ()
    notes: tuple[Finding, ...] = ()
    seconds: float = 0
    """For calibration and the search together."""


def policy_for(config: Config) -> Policy:
    return as_requested if config.max_error is None else smallest_within_budget


def search(calibrated: Calibrated, context: Context) -> Decision:
    decision, start = Decision(), time.perf_counter()
    if calibrated.problem is not None:
        try:
            decision = _decide(calibrated.problem, context.progress)
        except RunError as error:
            decision = Decision(notes=(without_samples(error, context.config),))
    seconds = calibrated.seconds + time.perf_counter() - start
    return dataclasses.replace(decision, notes=calibrated.notes + decision.notes, seconds=seconds)


def _decide(problem: Problem, progress: Progress) -> Decision:
    config, evaluator = problem.recipe.config, Evaluator(problem, progress)
    choices = policy_for(config)(GraphCandidates(problem, progress), evaluator.measure, config)
    notes = []
    if choices and not any(choices.values()):
        notes.append(RunNote.NOTHING_FITS(budget=config.max_error))

    # Few or unusual samples can mislead, so calibration is kept only if it measures no worse.
    plain = bool(problem.recipe.rounder.calibration) and (
        evaluator.measure(choices, plain=True).error < evaluator.measure(choices).error
    )
    if plain:
        notes.append(RunNote.CALIBRATION_DROPPED())
    recipe = evaluator.recipe(choices, plain=plain)
    # The statistics are about to be deleted. Every chosen weight is in the rounder's cache by now.
    rounder = dataclasses.replace(recipe.rounder, calibration=None)
    held_out = problem.reference.samples if problem.held_out else None
    return Decision(
        dataclasses.replace(recipe, rounder=rounder), held_out, evaluator.trials, tuple(notes)
    )
