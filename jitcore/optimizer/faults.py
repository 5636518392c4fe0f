"""Recovering from a wrong rewrite rule: finding it by bisection, and running again without it."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import onnx_ir as ir

from jitcore.errors import VerificationError
from jitcore.findings.run import RunNote
from jitcore.graph.engine import RuleFault
from jitcore.optimizer.draft import Draft, clean
from jitcore.optimizer.reading import Original
from jitcore.passes.cleaning import INLINING, rule_names
from jitcore.passes.spec import Context
from jitcore.verify import ResultStuck

# With this many rules at fault already, something else is wrong.
_MAX_FAULTS = 4

_T = TypeVar("_T")


class _InliningGrew(Exception):
    """No fault, and not reported, but the model is better off with its functions."""


def retry_without_faulty_rules(attempt: Callable[[Context], _T], context: Context) -> _T:
    while True:
        try:
            return attempt(context)
        except _InliningGrew:
            rule, cause = INLINING, None
        except RuleFault as fault:
            if fault.rule in context.left_out:
                raise
            rule, cause = fault.rule, fault.cause
        context = dataclasses.replace(context, left_out={**context.left_out, rule: cause})


def refuse_growth_by_inlining(draft: Draft[Any]) -> None:
    """Inlining repeats a function's body. Only the finished model shows whether that paid."""
    if draft.changes.rules[INLINING] and draft.last.nbytes > draft.first.nbytes:
        raise _InliningGrew


@contextmanager
def tracing_faults(original: Original, draft: Draft[ir.Model], context: Context) -> Iterator[None]:
    """Turn a VerificationError into a RuleFault, if leaving out a rule makes the result right."""
    lossless = [spec for spec in draft.reports if not spec.lossy]

    def is_right_without(rules: Collection[str]) -> bool:
        cleaned = retry_without_faulty_rules(
            lambda context: clean(original.copy(), lossless, context),
            dataclasses.replace(context, left_out=dict.fromkeys(rules)),
        )
        try:
            original.verify(cleaned.model)
        except VerificationError:
            return False
        return True

    try:
        yield
    except ResultStuck:
        raise  # every step of the bisection would wait as long
    except VerificationError as error:
        if len(context.faults) >= _MAX_FAULTS:
            raise
        if (rule := _bisect(list(draft.changes.rules), is_right_without)) is None:
            raise
        raise RuleFault(rule, RunNote.CHANGED_RESULTS(error=str(error))) from error


def _bisect(
    fired: Sequence[str], is_right_without: Callable[[Collection[str]], bool]
) -> str | None:
    """Find the wrong one among the rules that fired, given in that order. None if none is."""
    if not is_right_without(rule_names()):
        return None
    # With one rule out, others may fire in its place, so only those that did fire are let in.
    idle = rule_names().difference(fired)
    # The last come first: leaving out an early rule can hide the fault of one that builds on it.
    suspects = list(reversed(fired))
    count = bisect.bisect_left(
        range(len(suspects)), True, key=lambda count: is_right_without({*idle, *suspects[:count]})
    )
    return suspects[count - 1] if count else None
