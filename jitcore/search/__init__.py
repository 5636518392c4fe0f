"""Choosing how each weight is stored, by running compressed models on samples.

`calibration` and `decision` hold two stages of a run. The search itself has three parts:

- `candidates` lists each layer's schemes, with their bytes and expected loss;
- `evaluator` builds the model for a set of choices, and measures it;
- a policy, `budget` or `requested`, decides which choices to try. It knows nothing of ONNX: its
  whole view of the model is in `choices`.
"""

from jitcore.search.calibration import Decision, Problem, calibrate_graph
from jitcore.search.choices import Trial
from jitcore.search.decision import search

__all__ = ["Decision", "Problem", "Trial", "calibrate_graph", "search"]
