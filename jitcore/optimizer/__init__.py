"""`optimize`, `Pipeline` and `Pass`. To follow a run from start to end, read `run.py`."""

from jitcore.optimizer.base import Pass
from jitcore.optimizer.pipeline import Pipeline, optimize
from jitcore.optimizer.registry import get_pass, register_pass, registered_passes

__all__ = ["Pass", "Pipeline", "get_pass", "optimize", "register_pass", "registered_passes"]
