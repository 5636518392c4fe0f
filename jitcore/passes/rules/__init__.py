"""The rewrite rules, by topic. Importing a topic adds its rules to the passes' rule sets."""

from jitcore.passes.rules import affine, folding, noops, transposes
from jitcore.passes.rules.sets import DEAD_CODE, FOLDING, FUSION, LAYOUT

__all__ = ["DEAD_CODE", "FOLDING", "FUSION", "LAYOUT", "affine", "folding", "noops", "transposes"]
