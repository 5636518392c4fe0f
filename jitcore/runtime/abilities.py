"""What the installed onnxruntime can do."""

import functools
from typing import Any

from jitcore.runtime.library import RunError, onnxruntime
from jitcore.runtime.local import LocalSession

_OLDEST_OPSET = 7


def version() -> str | None:
    """Return onnxruntime's version, or None when it is not installed."""
    try:
        return str(onnxruntime().__version__)
    except RunError:
        return None


def providers() -> list[str]:
    """Return the execution providers of the installed onnxruntime."""
    return [] if version() is None else list(onnxruntime().get_available_providers())


def max_opset() -> int | None:
    """Return the newest default-domain opset that onnxruntime loads, or None without it."""
    return None if version() is None else _probe_max_opset()


def runs(op_type: str, opset: int, element: str = "") -> bool:
    """Whether the CPU provider has the standard operator, for `element` ("float") if one is given.

    Without onnxruntime there is nothing to go by, and the answer is yes.
    """
    import onnx

    if version() is None:
        return True
    try:
        schema: Any = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return False
    for (first, last), types in _kernels().get(op_type, ()):
        # An open-ended kernel serves only the version that it was written for.
        current = first == schema.since_version or first < schema.since_version <= last < 2**30
        if current and (not element or f"tensor({element})" in types):
            return True
    return bool(schema.has_function or schema.has_context_dependent_function) and not element


@functools.cache
def _kernels() -> dict[str, list[tuple[tuple[int, int], set[str]]]]:
    found: dict[str, list[tuple[tuple[int, int], set[str]]]] = {}
    for kernel in onnxruntime().capi._pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            types = {name for names in kernel.type_constraints.values() for name in names}
            found.setdefault(kernel.op_name, []).append((kernel.version_range, types))
    return found


@functools.cache
def _probe_max_opset() -> int | None:
    import onnx
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), _OLDEST_OPSET - 1, -1):
        imports = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, opset_imports=imports, ir_version=7)
        try:
            LocalSession(model.SerializeToString(), optimize=False, threads=1)
        except RunError:
            continue
        return opset
    return None
