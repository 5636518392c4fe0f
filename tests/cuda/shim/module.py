"""Loading what the stand-in for NVRTC compiled, and running its kernels."""

import ctypes
import itertools
import subprocess
from functools import cache
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.cuda.shim import nvrtc

MOST_PARAMETER_BYTES = 4096
_seeds = itertools.count(1)


class KernelFault(RuntimeError):
    """A launch that a GPU would refuse, abort or get wrong."""


@cache
def _fibers():
    # A PyDLL keeps the GIL, so launches from several threads take turns.
    with TemporaryDirectory() as folder:
        path = Path(folder, "fibers.so")
        command = [*nvrtc.COMPILER, *nvrtc.LIBRARY, nvrtc.FOLDER / "fibers.cpp", "-o", path]
        subprocess.run(command, check=True)
        library = ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)
    library.shim_launch.restype = ctypes.c_char_p
    return library


@cache
def _library(code):
    _fibers()
    with TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        path.write_bytes(code)
        return ctypes.PyDLL(str(path))


class Module:
    def __init__(self, path):
        self._library = _library(Path(path).read_bytes())

    def get_function(self, name):
        return Function(self._library, name)


class Function:
    def __init__(self, library, name):
        self.name, self._spoil = name, library.spoil_shared_memory
        self._call, sizes = library[f"call_{name}"], (ctypes.c_int * 256)()
        self.sizes = sizes[: library[f"sizes_{name}"](sizes)]

    def bind(self, grid, block, args):
        """Check a launch and copy its arguments. Calling the result runs the kernel."""
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (grid, block))
        if min(*grid, *block) < 1 or prod(block) > 1024 or grid[0] >> 31 or max(grid[1:]) >> 16:
            raise KernelFault(f"{self.name}: invalid grid {grid} or block {block}")
        values = [_as_passed(argument) for argument in args]
        widths = [len(value) for value in values]
        if widths != self.sizes or sum(widths) > MOST_PARAMETER_BYTES:
            raise KernelFault(f"{self.name} takes {self.sizes} bytes, but was given {widths}")
        buffers = [np.frombuffer(value, np.uint8).copy() for value in values]

        def run():
            addresses = (ctypes.c_void_p * len(buffers))(*(b.ctypes.data for b in buffers))
            shape = ((ctypes.c_uint * 3)(*sizes) for sizes in (grid, block))
            seed = ctypes.c_uint64(next(_seeds))
            if fault := _fibers().shim_launch(self._call, self._spoil, addresses, *shape, seed):
                raise KernelFault(f"{self.name}: {fault.decode()}")

        return run

    def __call__(self, grid, block, args):
        self.bind(grid, block, args)()


def _as_passed(argument):
    """The bytes that CuPy would pass."""
    if isinstance(argument, np.ndarray) and argument.size != 1:
        raise TypeError("a NumPy array is passed by value, so it must have one element")
    if isinstance(argument, np.ndarray | np.generic | int | float):
        return np.asarray(argument).tobytes()
    address = 0 if argument is None else getattr(argument, "data", argument).ptr
    return np.uintp(address).tobytes()
