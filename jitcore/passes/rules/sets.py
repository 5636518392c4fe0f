"""One rule set for each graph pass."""

from jitcore.graph.engine import RuleSet

FOLDING = RuleSet()
DEAD_CODE = RuleSet()
FUSION = RuleSet()
LAYOUT = RuleSet()
