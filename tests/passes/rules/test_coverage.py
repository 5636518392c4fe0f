import importlib
from pathlib import Path

from jitcore.passes.builtin import GRAPH_PASSES


def test_every_rule_has_a_case_where_it_fires_and_a_near_miss():
    covered = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f"{__package__}.{path.stem}")
        covered |= {(case.rule, case.fires) for case in getattr(module, "CASES", ())}
    rules = set().union(*(step.rule_set.names() for step in GRAPH_PASSES))
    assert covered == {(rule, fires) for rule in rules for fires in (True, False)}
