"""Numba kernels and the threads that run them. Numba is imported only to compile a kernel."""

from jitcore.cpu.native import cpu_name
from jitcore.cpu.threads import get_num_threads, set_num_threads

__all__ = ["cpu_name", "get_num_threads", "set_num_threads"]
