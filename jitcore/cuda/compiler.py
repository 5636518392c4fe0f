"""From CUDA C++ to code on the current device, by way of NVRTC and the disk cache.

CuPy would compile the source itself, but always flushes subnormals to zero when it does.
"""

import hashlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from jitcore.cuda.sources import Source
from jitcore.errors import GpuUnavailable
from jitcore.support import diskcache

Defines: TypeAlias = tuple[tuple[str, int | str], ...]

# One IEEE rounding for each operation, as on the CPU.
EXACT_BITS = ("--ftz=false", "--fmad=false", "--prec-div=true", "--prec-sqrt=true")
_PACKAGE = Path(__file__).parent


def architecture(nvrtc: Any, capability: int) -> str:
    """What to compile for: the device itself, or PTX for one that is newer than NVRTC."""
    try:
        supported, version = nvrtc.getSupportedArchs(), nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise GpuUnavailable(
            f"CuPy cannot load NVRTC, which compiles the kernels ({error}); install it with "
            "pip install 'cuda-toolkit[nvrtc]', in the major version of CUDA that CuPy is for"
        ) from error
    if capability in supported:
        return f"sm_{capability}"
    if capability > min(supported):
        return f"compute_{max(older for older in supported if older < capability)}"
    raise GpuUnavailable(
        f"the GPU has compute capability {capability / 10}, but CUDA {version[0]} needs "
        f"{min(supported) / 10} or more; install CuPy and NVRTC for an earlier CUDA"
    )


def options_for(defines: Defines, target: str) -> tuple[str, ...]:
    """NVRTC's command line."""
    macros = (
        f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in defines
    )
    return ("--std=c++17", f"--gpu-architecture={target}", *EXACT_BITS, *macros)


def translate(nvrtc: Any, source: Source, defines: Defines, target: str) -> bytes:
    """A cubin for a target such as "sm_90", or PTX for one such as "compute_90"."""
    names = [name.encode() for name, _ in source.headers]
    texts = [text.encode() for _, text in source.headers]
    options = options_for(defines, target)
    program = nvrtc.createProgram(source.text, source.name, texts, names)
    try:
        nvrtc.compileProgram(program, options)
        if not target.startswith("sm_"):
            return bytes(nvrtc.getPTX(program))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, a NUL
    except nvrtc.NVRTCError as error:
        raise GpuUnavailable(
            f"NVRTC could not compile {source.name} with {' '.join(options)}; check that its "
            f"installation is whole. It said: {error}\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


@cache
def _compiled(nvrtc: Any, source: Source, defines: Defines, target: str) -> tuple[str, bytes]:
    """The code, and a name that stands for all that it depends on."""
    inputs = repr((source, options_for(defines, target), nvrtc.getVersion()))
    name = f"cuda.{Path(source.name).stem}.{hashlib.sha256(inputs.encode()).hexdigest()[:20]}"
    code = diskcache.read(_PACKAGE, f"{name}.kernel")
    if code is None:
        code = translate(nvrtc, source, defines, target)
        diskcache.write(_PACKAGE, f"{name}.kernel", code)
    return name, code


def load(cupy: Any, source: Source, defines: Defines, kernel: str) -> Any:
    """The RawKernel of this name, for the current device only."""
    target = architecture(cupy.cuda.nvrtc, int(cupy.cuda.Device().compute_capability))
    name, code = _compiled(cupy.cuda.nvrtc, source, defines, target)
    # RawModule takes compiled code only from a file, and has read it when get_function returns.
    with TemporaryDirectory(prefix="jitcore-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"{name}.{'cubin' if target.startswith('sm_') else 'ptx'}")
        path.write_bytes(code)
        return cupy.RawModule(path=str(path)).get_function(kernel)
