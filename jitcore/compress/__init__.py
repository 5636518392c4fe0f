"""Storing weights in fewer bits: finding them, rounding them, and decoding them in the graph."""

from jitcore.compress.graphs import compress_weights
from jitcore.compress.mappings import compress_mapping
from jitcore.compress.scheme import TensorReport

__all__ = ["TensorReport", "compress_mapping", "compress_weights"]
