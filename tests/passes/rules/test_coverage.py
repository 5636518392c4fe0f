import importlib
import pkgutil
from pathlib import Path

from jitcore.graph.engine import RuleSet
from jitcore.passes import rules

ALL = RuleSet(rules.FOLDING, rules.DEAD_CODE, rules.FUSION, rules.LAYOUT)


def test_every_rule_has_a_case_where_it_fires_and_a_near_miss():
    covered = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f"{__package__}.{path.stem}")
        covered |= {(case.rule, case.fires) for case in getattr(module, "CASES", ())}
    assert covered == {(rule, fires) for rule in ALL.names() for fires in (True, False)}


def test_every_topic_is_listed_in_a_pass():
    for topic in pkgutil.iter_modules(rules.__path__):
        module = importlib.import_module(f"{rules.__name__}.{topic.name}")
        for name, held in vars(module).items():
            if isinstance(held, RuleSet):
                assert held.names() <= getattr(rules, name).names(), topic.name
