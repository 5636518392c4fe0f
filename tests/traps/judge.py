"""Decide whether an optimized model is a faithful replacement for a trap case's original."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort

from tests.traps.kit import CASES, graphs

TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-10, 1e-12)}


def judge(case, optimized, lossy_limit=0.05):
    """Return None, or the first fault as "kind: detail". `case` is a case function or its name."""
    return next(faults(case, optimized, lossy_limit), None)


def faults(case, optimized, lossy_limit=0.05):
    """Yield every fault found, the gravest kinds first."""
    case = CASES[case] if isinstance(case, str) else case
    original, feeds_list = case()
    try:
        onnx.checker.check_model(optimized, full_check=True)
    except Exception as error:
        yield f"invalid: {brief(error)}"
    yield from _interface(original, optimized)
    yield from _behaviour(case, original, optimized, feeds_list, lossy_limit)
    if _count(optimized, "DequantizeLinear") < _count(original, "DequantizeLinear"):
        yield "qdq: a DequantizeLinear was folded away"
    if optimized.ByteSize() > original.ByteSize() * 1.1 + 2048:
        yield f"size: grew from {original.ByteSize()} to {optimized.ByteSize()} bytes"
    if lost := _metadata(original) - _metadata(optimized):
        yield f"metadata: lost {', '.join(sorted(key for key, _ in lost))}"


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def brief(error):
    return " ".join(f"{type(error).__name__} {error}".split())[:300]


def _count(model, op_type):
    return sum(node.op_type == op_type for g in graphs(model.graph) for node in g.node)


def _metadata(model):
    graph = model.graph
    items = [(f"metadata_props[{p.key}]", p.value) for p in model.metadata_props]
    items += [(name, getattr(model, name)) for name in ("doc_string", "domain", "model_version")]
    items += [("graph doc_string", graph.doc_string)]
    items += [(f"doc_string of {v.name}", v.doc_string) for v in (*graph.input, *graph.output)]
    return {item for item in items if item[1]}


def _inputs(model):
    """Return (required, overridable). In IR 3 every weight is listed, and none is overridable."""
    stored = {t.name for t in model.graph.initializer}
    required = [v for v in model.graph.input if v.name not in stored]
    return required, [v for v in model.graph.input if v.name in stored and model.ir_version >= 4]


def _describe(type_proto):
    """Return the type as text, and the dims (int, name or None each; None without a shape)."""
    kind = type_proto.WhichOneof("value")
    if kind is None:
        return "untyped", None
    inner = getattr(type_proto, kind)
    if kind == "tensor_type":
        dims = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in inner.shape.dim
        ]
        name = onnx.TensorProto.DataType.Name(inner.elem_type)
        return name, dims if inner.HasField("shape") else None
    text, dims = _describe(inner.value_type if kind == "map_type" else inner.elem_type)
    return f"{kind}({text})", dims


def _interface(original, optimized):
    (old_in, old_defaults), (new_in, new_defaults) = _inputs(original), _inputs(optimized)
    if lost := {v.name for v in old_defaults} - {v.name for v in new_defaults}:
        yield f"overridable: {sorted(lost)} can no longer be fed"
    sides = ("input", old_in, new_in), ("output", original.graph.output, optimized.graph.output)
    for side, olds, news in sides:
        old_names, new_names = [v.name for v in olds], [v.name for v in news]
        if old_names != new_names:
            yield f"interface: {side}s {old_names} became {new_names}"
            continue
        for old, new in zip(olds, news, strict=True):
            (old_type, old_dims), (new_type, new_dims) = _describe(old.type), _describe(new.type)
            if old_type != new_type:
                yield f"interface: {side} {old.name} {old_type} became {new_type}"
            elif not _dims_kept(old_dims, new_dims, may_learn=side == "output"):
                yield f"interface: {side} {old.name} dims {old_dims} became {new_dims}"


def _dims_kept(old, new, may_learn):
    """An unknown dim may gain a name; on an output it may also gain a size (checked by running)."""
    if old is None:
        return True
    if new is None or len(old) != len(new):
        return False
    return all(
        a == b or (a is None and (may_learn or isinstance(b, str)))
        for a, b in zip(old, new, strict=True)
    )


def _behaviour(case, original, optimized, feeds_list, lossy_limit):
    names = [v.name for v in original.graph.output]
    declared = {v.name: _describe(v.type)[1] for v in optimized.graph.output}
    reference = session(original)
    try:
        candidate = session(optimized)
    except Exception as error:
        yield f"load: {brief(error)}"
        return
    for i, feed in enumerate(feeds_list):
        wanted = dict(zip(names, reference.run(names, feed), strict=True))
        try:
            got, again = (
                dict(zip(names, candidate.run(names, feed), strict=True)) for _ in range(2)
            )
        except Exception as error:
            yield f"run: feed {i}: {brief(error)}"
            continue
        for name, want in wanted.items():
            if name in case.random:
                fault = _form(want, got[name])
            else:
                fault = _differs(want, got[name], lossy_limit if case.lossy else None)
            if fault:
                yield f"values: {name}, feed {i}: {fault}"
            elif isinstance(want, np.ndarray) and any(
                isinstance(d, int) and d != size
                for d, size in zip(declared[name] or (), want.shape, strict=False)
            ):
                yield f"interface: output {name} declares {declared[name]} but is {want.shape}"
        for name in case.random:
            if np.array_equal(got[name], again[name]):
                yield f"random: {name} is the same on every run"
        for a, b in itertools.combinations(case.random, 2):
            if np.array_equal(got[a], got[b]):
                yield f"random: {a} and {b} are no longer independent"


def _form(want, got):
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"{want.dtype}{list(want.shape)} became {got.dtype}{list(got.shape)}"
    return None


def _differs(want, got, lossy_limit):
    if type(want) is not type(got):
        return f"{type(want).__name__} became {type(got).__name__}"
    if isinstance(want, dict):
        if want.keys() != got.keys():
            return "map keys changed"
        return _differs(*(np.float32([d[k] for k in want]) for d in (want, got)), lossy_limit)
    if isinstance(want, list):
        if len(want) != len(got):
            return f"sequence of {len(want)} became {len(got)}"
        return next(
            filter(None, (_differs(a, b, lossy_limit) for a, b in zip(want, got, strict=True))),
            None,
        )
    if fault := _form(want, got):
        return fault
    if want.dtype.kind != "f":
        return None if np.array_equal(want, got) else f"{np.sum(want != got)} elements differ"
    finite = np.isfinite(want)
    if not (np.isfinite(got[finite]).all() and np.array_equal(want[~finite], got[~finite], True)):
        return "NaN/inf pattern changed"
    a, b = want[finite].astype(np.float64), got[finite].astype(np.float64)
    if lossy_limit is not None:
        error = np.linalg.norm(a - b) / max(np.linalg.norm(a), 1e-300)
        return f"relative L2 error {error:.1%}" if error > lossy_limit else None
    rtol, atol = TOLERANCES[want.dtype.name]
    return None if np.allclose(b, a, rtol, atol) else f"off by up to {np.abs(a - b).max():.3g}"
