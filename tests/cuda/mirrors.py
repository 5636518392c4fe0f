"""Host arrays' doubles on a device, so that tests written for the CPU hold the GPU to the same."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from jitcore import to_float
from jitcore.cuda import device, launcher
from tests.cuda.fixtures import simulation
from tests.cuda.simulated.machine import host_bytes
from tests.images.cases import GUARD, SENTINEL, Backend


class Mirror:
    """`array` has the values, strides and misalignment of `host`, between sentinels."""

    def __init__(self, host):
        cupy, self._host = device.cupy(), host
        low, high = byte_bounds(host) if host.size else (host.ctypes.data,) * 2
        self._bytes, start = host_bytes(low, high - low), GUARD + low % 16
        self._inside = slice(start, start + high - low)
        padded = np.full(self._inside.stop + GUARD, SENTINEL, np.uint8)
        padded[self._inside] = self._bytes
        self._buffer = cupy.asarray(padded)
        first = self._buffer[start + host.ctypes.data - low :].data
        self.array = cupy.ndarray(host.shape, host.dtype, first, host.strides)

    def copy_back(self):
        padded = self._buffer.get()
        self._bytes[:] = padded[self._inside]
        padded[self._inside] = SENTINEL
        assert (padded == SENTINEL).all()


class Tensor:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def few_blocks():
    """Small arrays take several turns of a grid-stride loop, as large ones do."""
    return mock.patch.multiple(launcher, BLOCKS_PER_MULTIPROCESSOR=1, _multiprocessors=lambda *_: 3)


def through_the_device(images, out=None, **options):
    """`to_float` of host arrays, by way of their mirrors."""
    listed = isinstance(images, list)
    source = [Mirror(frame).array for frame in images] if listed else Mirror(images).array
    if out is None:
        return to_float(source, **options).get()
    target = Mirror(out)
    assert to_float(source, out=target.array, **options) is target.array
    target.copy_back()
    return out


def _backend(name, marker, runtime, grid):
    def convert(images, **options):
        with runtime(), grid():
            return through_the_device(images, **options)

    return pytest.param(Backend(name, convert), marks=marker)


DEVICE_BACKENDS = [
    _backend("cuda-simulated", pytest.mark.cuda_host, simulation, few_blocks),
    _backend("cuda", pytest.mark.gpu, nullcontext, nullcontext),
    _backend("cuda-few-blocks", pytest.mark.gpu, nullcontext, few_blocks),
]
