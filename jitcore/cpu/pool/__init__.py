"""A NumPy data allocator (NEP 49) whose callbacks are kernels, and zeroing.

`sizes`, `structs`, `system`, `arena` and `launch` run in every process. The other modules are the
kernels' sources, and import Numba.
"""
