"""A NumPy data allocator (NEP 49) whose callbacks are kernels."""
