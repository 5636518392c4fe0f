"""`jitcore passes` and `jitcore info`."""

import platform
from importlib import metadata

import jitcore
from jitcore.cli.terminal import show_pairs


def passes() -> None:
    """List the passes in running order, with their expected impact."""
    from jitcore.passes import registered_passes

    show_pairs((step.name, f"{step.impact:<10}{step.description}") for step in registered_passes())


def info() -> None:
    """Show versions, CPU, threads and GPU."""
    from jitcore import cpu, runtime
    from jitcore.cuda import device

    installed = runtime.version()
    providers = runtime.providers()
    show_pairs(
        [
            ("jitcore", jitcore.__version__),
            ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
            *((name, metadata.version(name)) for name in ("numpy", "numba", "onnx", "onnx-ir")),
            (
                "onnxruntime",
                f"{installed}, opsets up to {runtime.max_opset()}, {', '.join(providers)}"
                if installed
                else f"not installed, so results are not verified; {runtime.INSTALL_REMEDY}",
            ),
            ("CPU", cpu.cpu_name()),
            ("Threads", str(cpu.get_num_threads())),
            ("GPU", device.describe()),
        ]
    )
