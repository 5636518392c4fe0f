"""The rewrite rules, by topic. Importing a topic adds its rules to the passes' rule sets."""

import importlib

from jitcore.passes.rules.sets import DEAD_CODE, FOLDING, FUSION, LAYOUT

__all__ = [
    "DEAD_CODE",
    "FOLDING",
    "FUSION",
    "LAYOUT",
    "RESHAPES",
    "SHAPE_CHAINS",
    "SPARING_WEIGHTS",
]

# Of two rules for one operator, the one that is registered first is tried first.
_TOPICS = """
    folding shape_chains noops duplicates activations norms attention rotary affine products
    padding reshapes slices gathers arithmetic transposes regions
"""
for _topic in _TOPICS.split():
    importlib.import_module(f"{__name__}.{_topic}")

SPARING_WEIGHTS = FUSION.from_topics("activations", "norms", "attention", "rotary")
"""The fusions that wait for an opset. They change no layer's weight, so its calibration holds."""
SHAPE_CHAINS = FOLDING.from_topics("shape_chains")
RESHAPES = FUSION.from_topics("reshapes")
