"""The simulation must have CuPy's interface, and must catch the faults that it is there for."""

import inspect
import re
import weakref
from contextlib import suppress
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from jitcore.cuda import device, memory
from jitcore.memory import device_empty
from tests.cuda import simulated as stand_in
from tests.cuda.fixtures import simulation
from tests.cuda.simulated.machine import SCHEDULES, host_bytes

pytestmark = pytest.mark.cuda_host
CHECKED_METHODS = {"__call__", "__dlpack__", "__dlpack_device__", "__cuda_stream__"}


def parameters(function):
    """Names, each with whether it is optional. Cython puts a signature atop the docstring."""
    with suppress(TypeError, ValueError):
        found = inspect.signature(function).parameters.values()
        named = [p for p in found if p.name != "self" and not p.name.startswith("_")]
        if [p.name for p in named] != ["args", "kwargs"]:
            return [(p.name, p.default is not p.empty) for p in named]
    listed = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", function.__doc__.strip().splitlines()[0])[1]
    items = re.sub(r"\(.*?\)", "", listed).split(",")
    named = [(re.findall(r"\w+", item.partition("=")[0]), "=" in item) for item in items]
    return [(words[-1], optional) for words, optional in named if words and words != ["self"]]


def members(ours, theirs, path):
    """Every public name of the stand-in with CuPy's object of that name, which must exist."""
    for name in getattr(ours, "__all__", vars(ours)):
        value = getattr(ours, name)
        home = getattr(value, "__module__", None) or getattr(value, "__name__", "tests")
        imported = isinstance(ours, ModuleType) and ours is not stand_in
        if imported and (name.isupper() or (callable(value) and home != ours.__name__)):
            continue
        if imported and not callable(value) and not isinstance(value, int):
            continue
        if name.startswith("_") and name not in CHECKED_METHODS:
            continue
        yield f"{path}.{name}", value, getattr(theirs, name)
        if isinstance(value, type | ModuleType | SimpleNamespace):
            yield from members(value, getattr(theirs, name), f"{path}.{name}")


def test_names_signatures_and_constants_are_cupys():
    import cupy

    from tests.cuda.simulated.kernels import RawKernel

    pairs = [*members(stand_in, cupy, "cupy"), *members(RawKernel, cupy.RawKernel, "RawKernel")]
    drifted = {}
    for path, ours, theirs in pairs:
        if isinstance(ours, int) and ours != theirs:
            drifted[path] = ours, theirs
        elif callable(ours) and not (inspect.isclass(ours) and issubclass(ours, Exception)):
            mine, real = parameters(ours), parameters(theirs)
            # The stand-in may leave out options at the end.
            if mine != real[: len(mine)] or not all(optional for _, optional in real[len(mine) :]):
                drifted[path] = mine, real
    assert not drifted
    assert {"cupy.cuda.runtime.memcpyAsync", "cupy.cuda.Stream.wait_event"} <= {p[0] for p in pairs}


def test_views_of_a_real_cupy_array_keep_its_owner_alive(monkeypatch):
    import cupy  # making an array on given memory, and views of it, needs no driver

    monkeypatch.setattr(memory, "cupy", lambda: cupy)
    monkeypatch.setattr(memory, "current_device", lambda: 0)
    owner = {"anything"}
    alive = weakref.ref(owner)
    view = memory.device_array(4096, 24, owner, (3, 4), np.dtype(ml_dtypes.bfloat16), "F")[1:]
    del owner
    assert (view.data.ptr, view.strides, device.is_device_array(view)) == (4098, (2, 6), True)
    assert alive()
    del view
    assert not alive()


def values_seen(*, non_blocking, wait):
    seen = set()
    for seed, schedule in enumerate(SCHEDULES):
        with simulation(schedule, seed) as cupy:
            array = cupy.asarray(np.zeros(1))
            cupy.cuda.Device().synchronize()
            with cupy.cuda.Stream(non_blocking=non_blocking) as side:
                array.fill(1)
            if wait:
                cupy.cuda.get_current_stream().wait_event(side.record())
            seen.add(array.item())
    return seen


def test_only_events_and_the_legacy_stream_give_an_order():
    assert values_seen(non_blocking=True, wait=False) == {0, 1}
    assert values_seen(non_blocking=True, wait=True) == {1}
    assert values_seen(non_blocking=False, wait=False) == {1}


@pytest.mark.parametrize("offset", [-1, 100])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_write_outside_an_array_is_caught(pooled, offset):
    with pytest.raises(AssertionError, match="a write"), simulation("lazy") as cupy:
        array = (device_empty if pooled else cupy.empty)(100, np.uint8)
        cupy.cuda.Device().synchronize()
        stray = host_bytes(array.data.ptr + offset, 1)
        before, stray[0] = stray[0], 0
        del array
    if pooled:  # the block lives on in the default pool
        stray[0] = before
