"""The search stage: a policy chooses among the candidates, with the evaluator's measurements."""

import dataclasses

from jitcore.config import Config
from jitcore.findings.run import RunNote
from jitcore.runtime import RunError
from jitcore.search.budget import smallest_within_budget
from jitcore.search.calibration import Decision, Problem, without_samples
from jitcore.search.candidates import GraphCandidates
from jitcore.search.choices import Policy
from jitcore.search.evaluator import Evaluator
from jitcore.search.requested import as_requested


def policy_for(config: Config) -> Policy:
    return as_requested if config.max_error is None else smallest_within_budget


def search(problem: Problem | Decision) -> Decision:
    if isinstance(problem, Decision):
        return problem
    try:
        return _decide(problem)
    except RunError as error:
        return without_samples(error, problem.recipe.config)


def _decide(problem: Problem) -> Decision:
    config, evaluator = problem.recipe.config, Evaluator(problem)
    choices = policy_for(config)(GraphCandidates(problem), evaluator.measure, config)
    notes = [] if problem.reference.measurable else [RunNote.NOTHING_TO_MEASURE()]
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
