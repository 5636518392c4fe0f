"""The CUDA back end, and the only importer of CuPy, which it loads on first use."""
