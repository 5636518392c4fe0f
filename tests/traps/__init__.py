"""Small valid ONNX models that careless optimizers and quantizers get wrong.

Each case returns `(model, feeds_list)`; its docstring names the mistake. Many end in a Neg so
that the pattern under test does not produce a graph output, which makes some tools skip it.
"""

# Importing a topic registers its cases in kit.CASES.
from tests.traps import (  # noqa: F401
    arithmetic,
    control_flow,
    dialects,
    file_size,
    fusions,
    interface,
    shapes,
    weights,
)
