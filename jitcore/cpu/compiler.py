"""How Numba compiles a kernel: without fast math, exceptions or its runtime library."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.registry import cpu_target

from jitcore.cpu.job import Job

KernelSource: TypeAlias = Callable[[Any, int, int], int]
_Function = TypeVar("_Function", bound=Callable[..., Any])

JOB = numba.from_dtype(np.dtype(Job))
SIGNATURE = numba.int64(JOB, numba.int64, numba.int64)
_OPTIONS = {"error_model": "numpy", "_nrt": False, "forceinline": True}


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is set to debug a user's own code. Kernels cannot run uncompiled."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_jit_enabled()
def helper(function: _Function) -> _Function:
    """Make a function callable from kernels."""
    compile = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(_Function, compile(function))


@_jit_enabled()
def compile_kernel(source: KernelSource) -> tuple[Any, bytes | None]:
    """The compiled function, and its object code if that can be loaded without Numba."""
    compiled = numba.cfunc(SIGNATURE, **_OPTIONS)(source)
    # Loading code with a missing symbol aborts the process, so it may name only LLVM's own.
    if re.search(r'^declare [^@]*@(?!"?llvm\.)|= external ', compiled.inspect_llvm(), re.MULTILINE):
        return compiled, None
    try:
        _, _, (object_code, _) = compiled._library.serialize_using_object_code()
    except (AttributeError, RuntimeError, ValueError):  # not a public interface of Numba
        return compiled, None
    return compiled, object_code


def target_triple() -> str:
    return str(cpu_target.target_context.codegen().magic_tuple()[0])


def converts_float16() -> bool:
    """Whether the target has instructions for it. Elsewhere LLVM calls a library that is absent."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    has_f16c = "+f16c" in features and "+avx" in features
    return has_f16c or target_triple().startswith(("aarch64", "arm64"))
