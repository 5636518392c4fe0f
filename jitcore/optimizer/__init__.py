"""`optimize`, `Pipeline` and `Pass`. To follow a run from start to end, read `run.py`."""

from jitcore.optimizer.passes import Pass, get_pass, register_pass, registered_passes
from jitcore.optimizer.pipeline import Pipeline, optimize

__all__ = ["Pass", "Pipeline", "get_pass", "optimize", "register_pass", "registered_passes"]
