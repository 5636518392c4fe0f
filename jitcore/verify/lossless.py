"""Deciding whether a lossless result differs from its original by rounding alone."""

import itertools
from collections.abc import Iterable, Sequence

from jitcore.findings import Finding
from jitcore.findings.verification import Observed
from jitcore.verify.cases import Case
from jitcore.verify.elements import relative_error
from jitcore.verify.outputs import Output, changed_form
from jitcore.verify.pair import Answers, ModelPair, differs
from jitcore.verify.tolerance import beyond_rounding, tolerances

_PERTURBATIONS = 4

# By case and output name: what the original gave when it was made to round differently.
_Variants = dict[tuple[Case, str], list[Output]]


class LosslessCheck:
    """The cases hold the original's outputs with onnxruntime's graph optimizations off.

    With them on, a wrong rewrite that onnxruntime shares with jitcore would go unseen.
    """

    def __init__(self, pair: ModelPair, cases: Sequence[Case]) -> None:
        self._pair = pair
        self._tolerances = tolerances(pair.original.flow, [case.expected for case in cases])
        self.notes: list[Finding] = []

    def accept(self, answers: Answers, *, optimized: bool) -> Answers:
        """Return the result's answers to measure, or raise VerificationError.

        `optimized` says whether `answers` were taken with onnxruntime's optimizations on.
        """
        doubtful = self._outside_tolerance(answers)
        # The optimizations round differently too, so those cases are run again without them.
        replaced = {case: answers[case] for case, _ in doubtful} if optimized else {}
        if replaced:
            plain = self._pair.run_result(list(replaced), optimize=False)
            answers, doubtful = answers | plain, self._outside_tolerance(plain)
        if doubtful:
            self._allow_for_sensitivity(doubtful, answers)
        self._check_optimized(replaced, answers)
        return answers

    def _outside_tolerance(self, answers: Answers) -> list[tuple[Case, str]]:
        return [
            (case, name)
            for case, outputs in answers.items()
            for name, want in case.comparable.items()
            if beyond_rounding(want, outputs[name], self._tolerances[name])
        ]

    def _allow_for_sensitivity(self, doubtful: list[tuple[Case, str]], answers: Answers) -> None:
        """Some models amplify rounding. Allow as much as it changes the original's own outputs."""
        self.notes += [Observed.SENSITIVE(output=name) for _, name in doubtful]
        optimized = self._pair.run_optimized_original(_cases_of(doubtful))
        variants: _Variants = {key: [] for key in doubtful}
        for case, name in doubtful if optimized else ():
            if self._tolerances[name].explains(case.expected[name], optimized[case][name]):
                variants[case, name].append(optimized[case][name])
        self._require_rounding(variants, answers)

    def _check_optimized(self, optimized: Answers, plain: Answers) -> None:
        """A sound graph is still no use if onnxruntime's defaults break it and not the original."""
        broken = [
            (case, name)
            for case, outputs in optimized.items()
            for name in case.comparable
            if self._is_far_off(name, plain[case][name], outputs[name])
        ]
        if not broken:
            return
        original = self._pair.run_optimized_original(_cases_of(broken))
        variants: _Variants = {}
        for case, name in broken:
            want, tolerance = case.expected[name], self._tolerances[name]
            if not original or beyond_rounding(want, original[case][name], tolerance):
                self.notes.append(Observed.OPTIMIZATIONS_OFF())
            else:
                variants[case, name] = []
        self._require_rounding(variants, optimized, "with onnxruntime's optimizations on, ")

    def _is_far_off(self, name: str, want: Output, got: Output) -> bool:
        if want.form != got.form:
            return bool(changed_form(want, got, any_shape=self._pair.may_change_shape(name)))
        gross = relative_error(want, got) > self._tolerances[name].gross
        return gross or got.finite_share < want.finite_share

    def _require_rounding(self, variants: _Variants, answers: Answers, context: str = "") -> None:
        """Perturb the original until its variants explain every difference, or else raise."""
        for attempt in itertools.count():
            unexplained = {}
            for (case, name), known in variants.items():
                want, got = case.expected[name], answers[case][name]
                if detail := beyond_rounding(want, got, self._tolerances[name], known):
                    unexplained[case, name] = detail
            if not unexplained:
                return
            if attempt == _PERTURBATIONS:
                (case, name), detail = next(iter(unexplained.items()))
                raise differs(case, name, context + detail)
            variants = {key: variants[key] for key in unexplained}
            if perturbed := self._pair.run_perturbed_original(_cases_of(variants), attempt):
                for (case, name), known in variants.items():
                    known.append(perturbed[case][name])


def _cases_of(outputs: Iterable[tuple[Case, str]]) -> list[Case]:
    return list(dict.fromkeys(case for case, _ in outputs))
