"""Finding the rewrite rule that made a result differ from its original."""

import bisect
from collections.abc import Callable, Collection, Sequence

from jitcore.graph.inlining import inline_functions
from jitcore.passes.builtin import GRAPH_PASSES


def find_culprit(
    fired: Sequence[str], is_right_without: Callable[[Collection[str]], bool]
) -> str | None:
    """Bisect the rules that fired, given in that order. None if the fault is not a rule's."""
    every = {inline_functions.__name__}.union(*(step.rule_set.names() for step in GRAPH_PASSES))
    # With one rule out, others may fire in its place, so only those that did fire are let in.
    idle = every.difference(fired)
    # The last come first: leaving out an early rule can hide the fault of one that builds on it.
    suspects = list(reversed(fired))
    if not is_right_without(every):
        return None
    count = bisect.bisect_left(
        range(len(suspects)), True, key=lambda count: is_right_without({*idle, *suspects[:count]})
    )
    return suspects[count - 1] if count else None
