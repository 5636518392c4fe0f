"""A quicker start. It changes the state of the whole process, so only the command may do it."""

import atexit
import gc
import importlib
import sys
import types
from typing import Any

# All that onnx_ir takes from SymPy while it is being imported, to put in a table.
_TABLED_FUNCTIONS = frozenset({"Max", "Min", "Mod", "floor", "sqrt"})


class _DeferredSympy(types.ModuleType):
    """Imports SymPy on first use. onnx_ir needs it only for arithmetic that jitcore does itself."""

    def __getattr__(self, name: str) -> Any:
        if name in _TABLED_FUNCTIONS:
            return lambda *arguments, **options: self._real(name)(*arguments, **options)
        return self._real(name)

    def _real(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_optimizer() -> None:
    """Import the optimizer without SymPy, and with the garbage collector paused."""
    if "onnx_ir" in sys.modules or not gc.isenabled():
        return  # the command runs inside another program
    deferred = _DeferredSympy("sympy")
    gc.disable()
    try:
        importlib.import_module("onnx")  # first, so that only onnx_ir gets the deferred SymPy
        sys.modules.setdefault(deferred.__name__, deferred)
        importlib.import_module("onnx_ir")
        deferred.withdraw()
        importlib.import_module("jitcore.optimizer")
    finally:
        deferred.withdraw()
        gc.freeze()
        gc.enable()
    # Otherwise the collector frees every node of every graph at exit, which is slow.
    atexit.register(gc.freeze)
