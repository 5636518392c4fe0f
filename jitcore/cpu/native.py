"""Kernels as machine code: compiled on first use, and from then on loaded without Numba."""

import ctypes
import importlib
import os
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from jitcore.cpu import cache as disk
from jitcore.support.activity import busy

# The one signature of every kernel: (job, start, stop) -> status. ctypes releases the GIL.
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_CODE_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")

Option: TypeAlias = str | int | None


class Kernel(NamedTuple):
    address: int
    call: Callable[[Any, int, int], int]
    owner: object  # keeps the code mapped


_kernels: dict[tuple[Option, ...], Kernel] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a change
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def kernel(builder: str, *options: Option) -> Kernel:
    """The kernel that `builder`, "module.function" in this package, returns for `options`."""
    key = (builder, *options)
    if key not in _kernels:
        with _lock:
            if key not in _kernels:
                _kernels[key] = _load_or_compile(builder, options)
    return _kernels[key]


def _load_or_compile(builder: str, options: tuple[Option, ...]) -> Kernel:
    name = "-".join(map(str, (builder, *options)))
    if (payload := disk.read(name, _target())) is not None:
        symbol, _, cached = payload.partition(b"\0")
        return _load(symbol.decode(), cached)

    with busy("compiling kernels, the first time only"):
        from jitcore.cpu.compiler import compile_kernel

        module, _, function = builder.rpartition(".")
        build = getattr(importlib.import_module(f"jitcore.cpu.{module}"), function)
        compiled, object_code = compile_kernel(build(*options))
    if object_code is not None:
        disk.write(name, _target(), compiled.native_name.encode() + b"\0" + object_code)
    return Kernel(compiled.address, _PROTOTYPE(compiled.address), compiled)


def _load(symbol: str, object_code: bytes) -> Kernel:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    engine.detach()  # never unmapped: daemon threads may run it while the interpreter exits
    return Kernel(address, _PROTOTYPE(address), engine)


@cache
def _target() -> str:
    """Everything besides the sources that decides whether machine code fits this process."""
    import llvmlite
    import llvmlite.binding as llvm

    parts = [llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with suppress(RuntimeError):  # LLVM cannot list features on every platform
        parts.append(llvm.get_host_cpu_features().flatten())
    return repr([*parts, *map(os.environ.get, _CODE_SETTINGS)])


def cpu_name() -> str:
    """The processor's model, as the system names it."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
