"""Launching kernels on the current device and stream.

A module that launches kernels lists all that it can use in `variants()`, for the tests to compile.
"""

from functools import cache
from typing import Any

import numpy as np

from jitcore.cuda import compiler, device, sources

THREADS = 256  # in a block, unless a kernel is given its own THREADS
WARP = 32
WIDEST = 16  # bytes that a thread can load or store at once
BLOCKS_PER_MULTIPROCESSOR = 32  # several times what fits at once, so that the last to end is short


class DeviceKernel:
    """A `KERNEL` of a .cu file with values for its macros. It compiles at the first launch."""

    def __init__(self, file: str, name: str, defines: dict[str, int | str]) -> None:
        self.source, self.name = sources.read(file), name
        self.threads = int(defines.get("THREADS", THREADS))
        self.defines = tuple(sorted({**defines, "THREADS": self.threads}.items()))
        self.parameters = sources.parameters(self.source, name)
        self._loaded: dict[tuple[Any, int], Any] = {}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.defines)})"

    def launch(self, blocks: int | tuple[int, ...], *arguments: Any) -> None:
        """Queue the kernel. Each argument is converted to its parameter's type, as by `typed`."""
        grid = blocks if isinstance(blocks, tuple) else (blocks,)
        pairs = zip(arguments, self.parameters.values(), strict=True)
        values = tuple([typed(argument, dtype) for argument, dtype in pairs])
        if not all(grid):
            return
        cupy = device.cupy()
        key = cupy, device.current_device()
        if key not in self._loaded:
            self._loaded[key] = compiler.load(cupy, self.source, self.defines, self.name)
        self._loaded[key](grid, (self.threads,), values)


@cache
def kernel(file: str, name: str, **defines: int | str) -> DeviceKernel:
    """The kernel `name` of `file` in kernels/, with these macros. This needs no GPU."""
    return DeviceKernel(file, name, defines)


def typed(value: Any, dtype: np.dtype[Any]) -> Any:
    """`value` in the form that makes CuPy pass exactly a `dtype`.

    A pointer is a device array, an address or None. A struct is a tuple of its fields in order,
    in which pointers are addresses, or what this function made of one earlier.
    """
    if dtype.names:
        if isinstance(value, np.ndarray) and value.nbytes == dtype.itemsize:
            return value
        # Without its fields, which NumPy would describe to CuPy at every launch.
        return np.array(value, dtype).view((np.void, dtype.itemsize))
    if dtype == sources.POINTER and not isinstance(value, int | np.integer):
        return dtype.type(0 if value is None else value.data.ptr)
    # From a Python integer, unlike one of its own, NumPy refuses what does not fit.
    return dtype.type(int(value) if isinstance(value, np.integer) else value)


def blocks_for(items: int, per_block: int = THREADS) -> int:
    """The size of a grid on the current device, for a kernel that strides over `items`."""
    most = _multiprocessors(device.cupy(), device.current_device()) * BLOCKS_PER_MULTIPROCESSOR
    return min(-(-items // per_block), most)


@cache
def _multiprocessors(cupy: Any, device_id: int) -> int:
    return int(cupy.cuda.Device(device_id).attributes["MultiProcessorCount"])
