"""Running a model. This is the only importer of onnxruntime, which is an optional extra."""

import ctypes
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jitcore.errors import JitcoreError

INSTALL_REMEDY = "install onnxruntime: pip install 'jitcore[runtime]'"
OUT_OF_MEMORY = "not enough memory"  # the whole message of such a RunError

_FATAL_ONLY = 4
_OLDEST_OPSET = 7
_LONGEST_CAUSE = 400

# The tensor types that onnxruntime converts to NumPy by itself. The others cross as bytes.
_NUMPY_TYPES = frozenset(
    {"bool", "string", "float16", "float", "double"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)

_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:")
# A place in onnxruntime's C++ source, then the signature of the function there.
_SOURCE_PLACE = re.compile(r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*?::\S*?\(.*?\)(?: const)? |\w+ )?")
_TEMPLATE_ARGUMENTS = re.compile(r"\[with .*?\] ")


class RunError(JitcoreError):
    """onnxruntime is missing, or could not load or run a model."""


def version() -> str | None:
    """Return onnxruntime's version, or None when it is not installed."""
    try:
        return str(_onnxruntime().__version__)
    except RunError:
        return None


def providers() -> list[str]:
    """Return the execution providers of the installed onnxruntime."""
    return [] if version() is None else list(_onnxruntime().get_available_providers())


def max_opset() -> int | None:
    """Return the newest default-domain opset that onnxruntime loads, or None without it."""
    return None if version() is None else _probe_max_opset()


def runs(op_type: str, opset: int, element: str = "") -> bool:
    """Whether the CPU provider has the standard operator, for `element` ("float") if one is given.

    Without onnxruntime there is nothing to go by, and the answer is yes.
    """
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


class Session:
    """A model loaded on the CPU provider.

    `optimize` switches onnxruntime's own graph rewrites. `weights` replaces initializers of the
    main graph by arrays of the same shape and NumPy type.
    """

    def __init__(
        self,
        model: bytes | Path,
        *,
        optimize: bool = True,
        threads: int | None = None,
        weights: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        ort = _onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or _default_threads()
        # Workers spin within a run, as usual, but not after it, where they would slow whatever
        # comes next: another session, for one.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Otherwise a name that ends in .ort would decide how the file is read.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        source = model if isinstance(model, bytes) else os.fspath(model)
        try:
            # onnxruntime borrows their memory for as long as the session lives.
            self._weights = {
                name: ort.OrtValue.ortvalue_from_numpy(np.require(array, requirements="C"))
                for name, array in (weights or {}).items()
            }
            for name, value in self._weights.items():
                options.add_initializer(name, value)
            # The fallback would retry on the same provider, and prints to stdout.
            self._session = ort.InferenceSession(
                source, options, ["CPUExecutionProvider"], enable_fallback=False
            )
            outputs = self._session.get_outputs()
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise RunError(_cause(error)) from error
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY
        self._names = [output.name for output in outputs]
        self._as_bytes = [output.name for output in outputs if _crosses_as_bytes(output.type)]

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return every output by name: an array, a list, a dict, or None for an empty optional."""
        try:
            return self._run({name: _to_runtime(value) for name, value in feed.items()})
        except Exception as error:
            raise RunError(_cause(error)) from error

    def _run(self, feed: dict[str, Any]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        if plain := [name for name in self._names if name not in self._as_bytes]:
            results.update(
                zip(plain, self._session.run(plain, feed, self._run_options), strict=True)
            )
        if self._as_bytes:
            wrap = _onnxruntime().OrtValue.ortvalue_from_numpy
            wrapped = {
                name: wrap(np.require(value, requirements="C"))
                if isinstance(value, np.ndarray)
                else value
                for name, value in feed.items()
                if value is not None
            }
            values = self._session.run_with_ort_values(self._as_bytes, wrapped, self._run_options)
            results.update(zip(self._as_bytes, map(_from_bytes, values), strict=True))
        return {name: results[name] for name in self._names}


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise RunError("onnxruntime is not installed") from error
    except (ImportError, OSError) as error:
        raise RunError(f"onnxruntime cannot be imported: {_cause(error)}") from error
    return onnxruntime


@functools.cache
def _kernels() -> dict[str, list[tuple[tuple[int, int], set[str]]]]:
    found: dict[str, list[tuple[tuple[int, int], set[str]]]] = {}
    for kernel in _onnxruntime().capi._pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            types = {name for names in kernel.type_constraints.values() for name in names}
            found.setdefault(kernel.op_name, []).append((kernel.version_range, types))
    return found


@functools.cache
def _probe_max_opset() -> int | None:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), _OLDEST_OPSET - 1, -1):
        imports = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, opset_imports=imports, ir_version=7)
        try:
            Session(model.SerializeToString(), optimize=False, threads=1)
        except RunError:
            continue
        return opset
    return None


def _default_threads() -> int:
    """0 lets onnxruntime choose, but it counts the machine's cores, not those allowed to us."""
    if not hasattr(os, "sched_getaffinity"):
        return 0
    allowed = len(os.sched_getaffinity(0))
    return allowed if allowed != os.cpu_count() else 0


def _crosses_as_bytes(type_name: str) -> bool:
    match = re.fullmatch(r"tensor\((\w+)\)", type_name)
    return match is not None and match[1] not in _NUMPY_TYPES


def _to_runtime(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.type.__module__ != "ml_dtypes":
        # onnxruntime reads the bytes as they lie, whatever their order.
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    tensor = numpy_helper.from_array(value)  # packs the types narrower than a byte
    result = _onnxruntime().OrtValue.ortvalue_from_shape_and_type(value.shape, tensor.data_type)
    if size := result.tensor_size_in_bytes():
        packed = tensor.raw_data
        if len(packed) != size:
            raise RunError(f"onnxruntime does not store {value.dtype} as ONNX does")
        ctypes.memmove(result.data_ptr(), packed, size)
    return result


def _from_bytes(value: Any) -> np.ndarray:
    size = value.tensor_size_in_bytes()
    data = bytes((ctypes.c_char * size).from_address(value.data_ptr())) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return numpy_helper.to_array(tensor)


def _cause(error: Exception) -> str:
    """Reduce an error to one line, without onnxruntime's status codes and C++ signatures."""
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or "bad_alloc" in text or "Failed to allocate" in text:
        return OUT_OF_MEMORY
    for noise in (_STATUS_PREFIX, _SOURCE_PLACE, _TEMPLATE_ARGUMENTS):
        text = noise.sub("", text)
    text = text.strip() or type(error).__name__
    return text if len(text) <= _LONGEST_CAUSE else text[: _LONGEST_CAUSE - 3] + "..."
