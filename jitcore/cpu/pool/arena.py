"""A native pool, as the handler object that NumPy takes.

Every array holds a reference to its handler, and the handler owns the pool's state. The state, the
lock and the machine code are not Python's to free, so arrays may die at any time, in any order.
"""

import ctypes
import os
from ctypes import c_int64, c_void_p
from functools import cache, partial

from jitcore.cpu.native import kernel
from jitcore.cpu.pool.sizes import CLASSES, LARGEST
from jitcore.cpu.pool.structs import BY_AGE, BY_CLASS, COUNTERS, FORKING, LINK, State
from jitcore.cpu.pool.system import POINTER_OFFSET, System

_Counters = c_int64 * len(COUNTERS)
_KEEPING_THE_GIL = ctypes.PYFUNCTYPE(c_int64, c_void_p, c_void_p, c_int64)
_KERNELS: dict[str, tuple[str, tuple[bool, ...]]] = {
    "on_malloc": ("pool.callbacks.allocate", (False,)),
    "on_calloc": ("pool.callbacks.allocate", (True,)),
    "on_realloc": ("pool.callbacks.reallocate", ()),
    "on_free": ("pool.callbacks.free", ()),
    "obtain": ("pool.blocks.obtain", ()),
    "evict": ("pool.blocks.evict", ()),
    "wipe": ("pool.zeroing.wipe", ()),
    "clear": ("pool.zeroing.clear", ()),
}


class _Runtime:
    """What all pools share: the kernels, the lock, and a state to copy."""

    def __init__(self) -> None:
        self.system = System()
        self.blank = State(name=b"jitcore", version=1, capsule_name=b"mem_handler")
        self.system.describe(self.blank)
        for field, (builder, options) in _KERNELS.items():
            setattr(self.blank, field, self._load(builder, *options))
        self.destructor = self._load("pool.callbacks.destroy", str(POINTER_OFFSET))
        self.control = _KEEPING_THE_GIL(self._load("pool.callbacks.control"))
        self.blank.lock = self.system.reserve(ctypes.sizeof(c_int64))

        add_to_lock = partial(self.control, ctypes.byref(self.blank), None)
        os.register_at_fork(
            before=partial(add_to_lock, FORKING),
            after_in_parent=partial(add_to_lock, -FORKING),
            after_in_child=partial(add_to_lock, -LARGEST),  # other threads' forks are gone too
        )

    def _load(self, builder: str, *options: str | bool) -> int:
        loaded = kernel(builder, *options)
        self.system.keep_forever(loaded)
        return loaded.address


_runtime = cache(_Runtime)


class Arena:
    """Cached blocks and their counters. Raises `Unsupported` where NumPy cannot be given one."""

    def __init__(self, cap: int) -> None:
        self._runtime = runtime = _runtime()
        self._address = address = runtime.system.reserve(ctypes.sizeof(State))
        ctypes.memmove(address, ctypes.byref(runtime.blank), ctypes.sizeof(State))
        self._state = state = State.from_address(address)
        state.context, state.cap = address, min(cap, LARGEST)
        state.by_age.next = state.by_age.previous = address + BY_AGE
        for index in range(CLASSES):
            ring = state.by_class[index]
            ring.next = ring.previous = address + BY_CLASS + index * LINK
        name = address + State.capsule_name.offset
        self.handler: object = runtime.system.new_capsule(address, name, runtime.destructor)
        self._evict = kernel("pool.blocks.evict").call

    def install(self, handler: object) -> object:
        """Make NumPy allocate through `handler` in this context, and return the one before."""
        return self._runtime.system.set_handler(handler)

    def counters(self) -> list[int]:
        """The values of `COUNTERS`, all from one moment."""
        values = _Counters()
        self._runtime.control(self._address, values, 0)
        return values[:]

    def trim(self) -> int:
        """Give every cached block back to the system, and return their bytes."""
        if released := self._evict(self._address, 0, 0):
            self._runtime.system.trim_heap()
        return released

    def close(self) -> None:
        """Stop caching. Arrays that are still alive give their blocks straight back."""
        self._state.cap = 0
        self._evict(self._address, 0, 0)
