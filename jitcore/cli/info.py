"""`jitcore passes` and `jitcore info`."""

from typing import Annotated

import jitcore
from jitcore.cli.flags import json_flag
from jitcore.cli.startup import import_optimizer
from jitcore.cli.terminal import errors_as_exit_codes, show_json, show_pairs

_SCHEMA_VERSION = 1
_LIBRARIES = ("numpy", "numba", "onnx", "onnx-ir")


def passes(as_json: Annotated[bool, json_flag()] = False) -> None:
    """List the passes in running order, with their expected impact."""
    import_optimizer()
    from jitcore.passes import registered_passes

    steps = registered_passes()
    if as_json:
        keys = ("name", "impact", "description", "lossy")
        listed = [{key: getattr(step, key) for key in keys} for step in steps]
        show_json({"schema_version": _SCHEMA_VERSION, "passes": listed})
    else:
        show_pairs((step.name, f"{step.impact:<10}{step.description}") for step in steps)


def info(as_json: Annotated[bool, json_flag()] = False) -> None:
    """Show versions, CPU, threads and GPU."""
    import platform
    from importlib import metadata

    from jitcore import cpu, runtime
    from jitcore.cuda import device

    with errors_as_exit_codes():
        installed, providers, opset = runtime.version(), runtime.providers(), runtime.max_opset()
        machine = {
            "CPU": cpu.cpu_name(),
            "Threads": cpu.get_num_threads(),
            "GPU": device.describe(),
        }
    versions = {
        "jitcore": jitcore.__version__,
        "Python": platform.python_version(),
        **{name: metadata.version(name) for name in _LIBRARIES},
        "System": f"{platform.system()} {platform.machine()}",
    }
    if as_json:
        engine = {"onnxruntime": installed, "max_opset": opset, "providers": providers}
        facts = {key.lower(): value for key, value in (versions | engine | machine).items()}
        show_json({"schema_version": _SCHEMA_VERSION, **facts})
        return
    engine_text = (
        f"{installed}, opsets up to {opset}, {', '.join(providers)}"
        if installed
        else f"not installed, so results are not verified; {runtime.INSTALL_REMEDY}"
    )
    lines = {**versions, **machine, "onnxruntime": engine_text}
    show_pairs((label, str(value)) for label, value in lines.items())
