"""Stands in for `cupy.cuda.nvrtc`. Its cubin is a shared library for the host, built by g++."""

import re
import subprocess
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-x", "c++"]
LIBRARY = ["-O1", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-U_FORTIFY_SOURCE"]
_KERNEL = [
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-nostdlib", "-fsanitize=alignment,bounds,integer-divide-by-zero"),
    *("-D__global__=", "-D__launch_bounds__(...)="),
]


class NVRTCError(RuntimeError):
    pass


@dataclass
class _Program:
    name: str
    files: dict
    log: str = ""
    library: bytes = b""


@cache
def getVersion():
    """No real NVRTC has this version, so their entries in the disk cache never meet."""
    files = (FOLDER / name for name in ("cuda.h", "nvrtc.py"))
    return 0, zlib.crc32(b"".join(file.read_bytes() for file in files))


def getSupportedArchs():
    return 75, 80, 86, 89, 90, 100, 120


def createProgram(src, name, headers, include_names):
    included = {a.decode(): b.decode() for a, b in zip(include_names, headers, strict=True)}
    return _Program(name, {name: src, **included})


def compileProgram(prog, options):
    with TemporaryDirectory() as folder:

        def run(*arguments, text=None):
            done = subprocess.run(
                [*COMPILER, *arguments], input=text, cwd=folder, capture_output=True, text=True
            )
            prog.log += done.stderr
            if done.returncode:
                raise NVRTCError("NVRTC_ERROR_COMPILATION (6)")
            return done.stdout

        for name, text in prog.files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        macros = [option for option in options if option.startswith("-D")]
        prelude = ["-include", FOLDER / "cuda.h", *macros]
        code = run("-E", *prelude, prog.name)
        kernels = re.findall(r"__global__[^;{]*?\b(?!__)(\w+)\s*\(", code)
        exports = "".join(f"SHIM_EXPORT({name})\n" for name in kernels)
        text = f'#include "{prog.name}"\n{exports}'
        run(*LIBRARY, *_KERNEL, *prelude, "-", "-lgcc", "-o", "so", text=text)
        prog.library = Path(folder, "so").read_bytes()


def getCUBIN(prog):
    assert prog.library.endswith(b"\0")
    return prog.library[:-1]  # as CuPy does


def getProgramLog(prog):
    return prog.log


def destroyProgram(prog):
    prog.files.clear()
