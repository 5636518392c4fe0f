"""Old names, until their users have switched."""

from jitcore.cpu.kernels import ELEMENTS_PER_THREAD
from jitcore.cpu.quantization import TensorArrays as Buffers

__all__ = ["ELEMENTS_PER_THREAD", "Buffers"]
