"""Running the result on the original's cases, and adding the errors up to a `Verification`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitcore.findings import Finding
from jitcore.findings.verification import Inputs, Observed, Remedy, Skipped
from jitcore.support.text import counted, plain
from jitcore.verify.cases import Case
from jitcore.verify.lossless import LosslessCheck
from jitcore.verify.metrics import METRICS, Meter, Metric
from jitcore.verify.outputs import Outputs, breakage
from jitcore.verify.pair import ModelPair, differs

# Where rounding explains an error this large, it would explain a fault too.
_MEANINGLESS_ERROR = 0.3
_NOT_RUN = Inputs.NOT_RUN()


@dataclass(frozen=True)
class Verification:
    """How a result compared with its original, or why it could not be compared.

    `inputs` is "data" or "generated". `rel_l2` and `max_abs_error` are the worst over the outputs.
    `outputs` holds both by output name, with `mismatch`, the share of elements that changed in an
    integer, bool or string output. `kl` and `top1` are taken for lossy results. `error` is the
    value of the chosen metric. A figure that does not apply is None.
    """

    verified: bool
    inputs: str | None = None
    description: str = _NOT_RUN
    rel_l2: float | None = None
    max_abs_error: float | None = None
    outputs: dict[str, dict[str, float | None]] = field(default_factory=dict)
    reason: str | None = None
    remedy: str | None = None
    notes: tuple[str, ...] = ()
    kl: float | None = None
    top1: float | None = None
    error: float | None = None

    @classmethod
    def skipped(cls, reason: str, remedy: str | None = None) -> "Verification":
        """Return the record of a result that was not run against its original."""
        return cls(verified=False, reason=reason, remedy=remedy)

    @property
    def brief_description(self) -> str:
        """`description` without the shapes of generated inputs."""
        full = self.description
        if isinstance(full, Finding) and full.code is Inputs.GENERATED:
            return str(full.values["sets"])
        return full

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain JSON values."""
        return plain(vars(self))


class CaseComparison:
    """Takes the cases in rounds, and keeps only sums between them."""

    def __init__(self, pair: ModelPair, *, lossy: bool, metric: Metric) -> None:
        self._pair, self._lossy, self._metric = pair, lossy, metric
        self._meter = Meter(metric, *(METRICS if lossy else ["rel_l2"]))
        self._errors = {
            name: self._meter.element_errors(name)
            for name in (value.name or "" for value in pair.original.model.graph.outputs)
        }
        self._cases = 0
        # By output: in how many cases it was random, and in how many its shape changed.
        self._random: Counter[str] = Counter()
        self._reshaped: Counter[str] = Counter()
        self._notes: list[Finding] = []

    def add(self, cases: Sequence[Case]) -> None:
        """Raises VerificationError for a result that must not be written."""
        self._cases += len(cases)
        self._random.update(name for case in cases for name in case.random)
        optimized = self._pair.run_optimized_result(cases)
        if optimized is None:
            self._notes.append(Observed.OPTIMIZATIONS_OFF())
        answers = optimized or self._pair.run_result(cases, optimize=False)
        if not self._lossy:
            check = LosslessCheck(self._pair, cases)
            answers = check.accept(answers, optimized=optimized is not None)
            self._notes += check.notes
        for case, outputs in answers.items():
            reshaped = {n for n, want in case.comparable.items() if want.form != outputs[n].form}
            if self._lossy:
                self._require_unbroken(case, outputs, reshaped)
                self._reshaped.update(reshaped)
            # Where rounding alone changed a shape, the elements no longer correspond.
            skipped = case.random if self._lossy else case.random | reshaped
            self._meter.add(case.expected, outputs, case.samples, skip=skipped)

    def _require_unbroken(self, case: Case, outputs: Outputs, reshaped: set[str]) -> None:
        """A lossy result may have any error. Only a broken output is refused."""
        for name, want in case.comparable.items():
            any_shape = name in reshaped and self._pair.may_change_shape(name)
            if detail := breakage(want, outputs[name], any_shape=any_shape):
                raise differs(case, name, detail)

    def record(self, description: Finding, notes: Sequence[Finding] = ()) -> Verification:
        generated = description.code is Inputs.GENERATED
        reason, remedy = self._why_inconclusive(generated) or (None, None)
        largest = (errors.max_abs_error for errors in self._errors.values())
        return Verification(
            verified=reason is None,
            inputs="generated" if generated else "data",
            description=description,
            rel_l2=self._meter.value("rel_l2"),
            kl=self._meter.value("kl") if self._lossy else None,
            top1=self._meter.value("top1") if self._lossy else None,
            error=self._meter.value(self._metric),
            max_abs_error=max((error for error in largest if error is not None), default=None),
            outputs={name: errors.to_dict() for name, errors in self._errors.items()},
            reason=reason,
            remedy=remedy,
            notes=(*notes, *dict.fromkeys(self._notes), *self._notes_on_outputs()),
        )

    def _why_inconclusive(self, generated: bool) -> tuple[Finding, Finding] | None:
        """Return a reason and a remedy if the errors say nothing about the result."""
        for name, errors in self._errors.items():
            if not self._lossy and errors.compared and errors.relative > _MEANINGLESS_ERROR:
                remedy = Remedy.GIVE_SAMPLES if generated else Remedy.COMPARE_ON_TASK
                return Skipped.ROUNDING_DOMINATES(output=name), remedy()
        if any(errors.compared for errors in self._errors.values()):
            return None
        if self._random:
            return Skipped.ALL_RANDOM(), Remedy.SAMPLES_WITHOUT_NOISE()
        remedy = Remedy.GIVE_SAMPLES if generated else Remedy.SAMPLES_WITH_RESULTS
        return Skipped.NO_FINITE_VALUES(), remedy()

    def _notes_on_outputs(self) -> Iterator[Finding]:
        sets = counted(self._cases, "input set")
        for name, errors in self._errors.items():
            if self._random[name] == self._cases:
                yield Observed.RANDOM(output=name)
            elif count := self._random[name]:
                yield Observed.SOMETIMES_RANDOM(output=name, count=count, sets=sets)
            elif not errors.compared:
                yield Observed.EMPTY(output=name)
            if count := self._reshaped[name]:
                yield Observed.RESHAPED(output=name, count=count, sets=sets)
            if self._lossy and errors.mismatch:
                yield Observed.ELEMENTS_CHANGED(output=name, share=errors.mismatch)
