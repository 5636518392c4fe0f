"""Storing weights in fewer bits: finding them, rounding them, and decoding them in the graph.

`rounding.round_tensor` rounds every weight, and `checks` says which tensors to leave alone.
`graphs`, `mappings` and the checkpoints package find the weights and store the results.
"""

from jitcore.compress.scheme import TensorReport

__all__ = ["TensorReport"]
