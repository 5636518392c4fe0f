"""Quantizing and dequantizing.

A *sweep* is a kernel over a range of elements, such as finding ranges or encoding. `walks` cuts its
range into *spans* that share their scales, and runs the vector loop over each. Finding
scales takes a *program* of sweeps and of kernels over groups, which run tile by tile.
"""

from jitcore.cpu.quantization.launch import decode, encode, fit_and_encode, largest_magnitude

__all__ = ["decode", "encode", "fit_and_encode", "largest_magnitude"]
