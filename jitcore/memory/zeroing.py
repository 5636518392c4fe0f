"""`fill_zero`."""

from typing import TypeVar

import numpy as np

from jitcore.cpu.memory import zero_bytes
from jitcore.cuda.device import as_device_array, is_device_array
from jitcore.cuda.zeroing import zero_on_device
from jitcore.errors import InvalidType, InvalidValue

KERNEL_BYTES = 1 << 18  # below this, finding the layout costs more than the kernel saves
_Array = TypeVar("_Array")


def fill_zero(a: _Array) -> _Array:
    """Set every element of `a` to what `numpy.zeros` holds for its dtype, and return `a`.

    It takes any strides, and touches no byte outside the elements. A CuPy array or a CUDA DLPack
    tensor is zeroed on its own device, on the current stream.
    """
    if not isinstance(a, np.ndarray):
        if not is_device_array(a):
            raise InvalidType(f"a must be a CUDA array or a NumPy array, got {type(a).__name__}")
        zero_on_device(as_device_array(a, "a"))
        return a
    if not a.flags.writeable:
        raise InvalidValue("a is read-only; pass a writable array")
    plain, dtype = np.asarray(a), a.dtype
    # Not for objects, whose references must be released, nor for structured arrays, which may be
    # a view of some fields with the others in its gaps.
    if a.nbytes >= KERNEL_BYTES and not dtype.hasobject and dtype.names is None:
        (plain,) = np.nditer(plain, ["zerosize_ok"], ["readwrite"]).itviews  # in memory order
        if plain.flags.c_contiguous:
            zero_bytes(plain)
            return a
    plain[...] = 0 if dtype.kind in "biufc" else np.zeros((), dtype)
    return a
