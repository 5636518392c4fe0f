"""Computing a node whose inputs are constants.

What is sure to be small, quick and safe is computed in this process. All else goes to a worker,
with limits on its time and memory, and stays unfolded if it fails there.
"""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from jitcore import runtime
from jitcore.graph.arrays import CALCULATORS, MOVERS
from jitcore.graph.hazards import is_harmless, may_grow, traps
from jitcore.graph.nodes import Array, constant, is_op, optional, subgraphs_of
from jitcore.graph.operators import RANDOM

_MAX_LOOP_TURNS = 10_000
_INVALID_INPUT = (ValueError, IndexError, TypeError, ArithmeticError, MemoryError)

_MAX_SECONDS = 10
_MAX_FAULTS = 3  # in one model; then nothing more is sent to a worker
_WORKING_BYTES = 256 << 20
_FAULTS = "jitcore.folding_faults"  # a count, in the `meta` of a node and of its model


class Bounds(NamedTuple):
    """The most bytes that a node's outputs may take, and whether inference vouches for that."""

    nbytes: int
    is_sure: bool


def is_deterministic(node: ir.Node) -> bool:
    """Whether equal inputs are sure to give equal outputs. Unknown operators may do anything."""
    if node.domain not in ("", "ai.onnx.ml") or node.op_type in RANDOM:
        return False
    if is_op(node, "Dropout") and optional(node, 2) is not None:
        training = constant(optional(node, 2))
        return training is not None and not training.any()
    return all(is_deterministic(inner) for graph in subgraphs_of(node) for inner in graph)


def may_fold(node: ir.Node) -> bool:
    """Whether to compute the node ahead of time, given constant inputs."""
    if node.op_type == "DequantizeLinear":
        return False  # that would undo the model's quantization
    if is_op(node, "Loop"):
        turns = constant(optional(node, 0))
        if turns is None or turns.max() > _MAX_LOOP_TURNS:
            return False
    inner = (item for graph in subgraphs_of(node) for item in graph)
    return is_deterministic(node) and all(map(may_fold, inner))


def evaluate(
    node: ir.Node, known: Mapping[ir.Value, Array], model: ir.Model, bounds: Bounds
) -> list[Array | None] | None:
    """Return one array for each output in use, or None if the node cannot be computed here.

    `known` holds every value that the node reads, those that its subgraphs capture included.
    """
    inputs = [None if value is None else known[value] for value in node.inputs]
    if traps(node, inputs):
        return None
    fits = bounds.is_sure or not may_grow(node, inputs, bounds.nbytes)
    if fits and (result := _in_numpy(node, inputs)) is not None:
        return [result]
    if fits and is_harmless(node, inputs):
        return _in_runtime(node, known, model.opset_imports, None)
    if node.meta.get(_FAULTS) or model.meta.get(_FAULTS, 0) >= _MAX_FAULTS:
        return None
    memory = _WORKING_BYTES + 4 * (bounds.nbytes + sum(array.nbytes for array in known.values()))
    limits = runtime.Limits(most_seconds=_MAX_SECONDS, memory_bytes=memory)
    try:
        results = _in_runtime(node, known, model.opset_imports, limits)
    except runtime.Fault:
        results, model.meta[_FAULTS] = None, model.meta.get(_FAULTS, 0) + 1
    if results is None or sum(a.nbytes for a in results if a is not None) > bounds.nbytes:
        node.meta[_FAULTS] = 1  # each later round, and each reader, would try it again
        return None
    return results


def _in_numpy(node: ir.Node, inputs: list[Array | None]) -> Array | None:
    evaluator = MOVERS.get(node.op_type)
    if evaluator is None and all(array is not None and _is_plain(array) for array in inputs):
        evaluator = CALCULATORS.get(node.op_type)
    if evaluator is None or node.domain:
        return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(evaluator(node, *inputs))
    except _INVALID_INPUT:
        return None


def _is_plain(array: Array) -> bool:
    return array.dtype.kind in "biuf" and array.dtype.type.__module__ == "numpy"


def _in_runtime(
    node: ir.Node,
    known: Mapping[ir.Value, Array],
    opsets: Mapping[str, int],
    limits: runtime.Limits | None,
) -> list[Array | None] | None:
    """In a worker if there are `limits`. Raises Fault."""
    if runtime.version() is None:
        return None
    graph = helper.make_graph(
        [ir.serde.serialize_node(node)],
        "constant",
        [],
        [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
    )
    feed = {}
    for value, array in known.items():
        name = value.name or ""
        if array.dtype.kind in "OSU":  # as an initializer, bytes need not be valid UTF-8
            graph.initializer.append(numpy_helper.from_array(array.astype(object), name))
        else:
            element = ir.DataType.from_numpy(array.dtype).value
            graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
            feed[name] = array
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    ir_version = max(4, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
    source = model.SerializeToString()
    try:
        if limits is None:
            results = runtime.LocalSession(source, optimize=False, threads=1).run(feed)
        else:
            session = runtime.Session(source, optimize=False, threads=1, limits=limits)
            with closing(session):
                results = session.run(feed)
    except runtime.Fault:
        raise
    except runtime.RunError:
        return None
    if not all(isinstance(result, np.ndarray) for result in results.values()):
        return None  # a sequence, a map or an optional cannot be stored as a constant
    return [results.get(value.name or "") for value in node.outputs]
