"""What `jitcore info` tells: versions, CPU, threads and GPU. It does not import the optimizer."""

import platform
from importlib import metadata
from typing import Any

from jitcore import cpu
from jitcore.cuda import device
from jitcore.findings.verification import Remedy
from jitcore.runtime import Runtime
from jitcore.support.text import Line
from jitcore.support.version import __version__

_LIBRARIES = ("numpy", "numba", "onnx", "onnx-ir")


def installation_dict(runtime: Runtime) -> dict[str, Any]:
    return {
        "schema_version": 1,
        **{label.lower(): value for label, value in _facts().items()},
        "onnxruntime": runtime.version,
        "max_opset": runtime.max_opset,
        "providers": runtime.available_providers,
    }


def installation_lines(runtime: Runtime) -> list[Line]:
    if runtime.version is None:
        text = f"not installed, so results are not verified; {Remedy.INSTALL_RUNTIME()}"
    else:
        providers = ", ".join(runtime.available_providers)
        text = f"{runtime.version}, opsets up to {runtime.max_opset}, {providers}"
    return [*((label, str(value)) for label, value in _facts().items()), ("onnxruntime", text)]


def _facts() -> dict[str, str | int]:
    return {
        "jitcore": __version__,
        "Python": platform.python_version(),
        **{name: metadata.version(name) for name in _LIBRARIES},
        "System": f"{platform.system()} {platform.machine()}",
        "CPU": cpu.cpu_name(),
        "Threads": cpu.get_num_threads(),
        "GPU": device.describe(),
    }
