"""What `jitcore info` tells: versions, CPU, threads and GPU. It does not import the optimizer."""

import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from jitcore import cpu
from jitcore.cuda import device
from jitcore.findings.verification import Remedy
from jitcore.runtime import Runtime
from jitcore.support.text import Line
from jitcore.support.version import __version__

SCHEMA_VERSION = 1

_LIBRARIES = ("numpy", "numba", "onnx", "onnx-ir")


@dataclass(frozen=True)
class Installation:
    facts: dict[str, str | int]
    runtime: Runtime

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            **{label.lower(): value for label, value in self.facts.items()},
            "onnxruntime": self.runtime.version,
            "max_opset": self.runtime.max_opset,
            "providers": self.runtime.available_providers,
        }

    def lines(self) -> list[Line]:
        runtime = self.runtime
        if runtime.version is None:
            text = f"not installed, so results are not verified; {Remedy.INSTALL_RUNTIME()}"
        else:
            providers = ", ".join(runtime.available_providers)
            text = f"{runtime.version}, opsets up to {runtime.max_opset}, {providers}"
        return [
            *((label, str(value)) for label, value in self.facts.items()),
            ("onnxruntime", text),
        ]


def installation() -> Installation:
    facts: dict[str, str | int] = {
        "jitcore": __version__,
        "Python": platform.python_version(),
        **{name: metadata.version(name) for name in _LIBRARIES},
        "System": f"{platform.system()} {platform.machine()}",
        "CPU": cpu.cpu_name(),
        "Threads": cpu.get_num_threads(),
        "GPU": device.describe(),
    }
    return Installation(facts, Runtime())
