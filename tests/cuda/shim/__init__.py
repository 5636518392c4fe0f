"""The .cu sources, run on the host.

`nvrtc` compiles them with g++, and `Module` loads and runs what it made. A misaligned access, an
index beyond an array, a deadlock and an argument of the wrong width all raise `KernelFault`.
"""

from tests.cuda.shim import nvrtc
from tests.cuda.shim.module import Function, KernelFault, Module

__all__ = ["Function", "KernelFault", "Module", "nvrtc"]
