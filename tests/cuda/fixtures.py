"""Fixtures that give a `cupy` module: the real one on a GPU, or the simulated one."""

import zlib
from contextlib import contextmanager
from unittest import mock

import pytest

from jitcore.cuda import device
from tests.cuda import simulated as simulated_cupy
from tests.cuda.simulated.machine import machine


@contextmanager
def simulation(schedule="random", seed=0):
    """jitcore on the simulated CuPy. Leaving runs what is still queued and checks the sentinels."""
    with mock.patch.object(device, "_load", lambda: simulated_cupy):
        machine.start(schedule, seed)
        try:
            yield simulated_cupy
        finally:
            machine.stop()


@pytest.fixture
def simulated(request):
    """For tests that look inside the simulation. They carry the marker `cuda_host` themselves."""
    with simulation(seed=zlib.crc32(request.node.nodeid.encode())) as module:
        yield module


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=pytest.mark.cuda_host),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else device.cupy()
