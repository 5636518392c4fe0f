"""`cupy.RawModule`, whose kernels the shim runs when their stream gets to them."""

from tests.cuda import shim
from tests.cuda.simulated import runtime
from tests.cuda.simulated.streams import defer


class RawKernel:
    def __init__(self, function):
        self._function, self._device = function, runtime.getDevice()

    def __call__(self, grid, block, args, **kwargs):
        assert not kwargs, "dynamic shared memory and stream= are not simulated"
        assert runtime.getDevice() == self._device, "the kernel was loaded on another device"
        defer(self._function.bind(grid, block, args))


class RawModule:
    def __init__(self, code=None, *, path=None):
        assert code is None, "CuPy compiles source with -ftz=true; load compiled code by path"
        self._module = shim.Module(path)

    def get_function(self, name):
        return RawKernel(self._module.get_function(name))
