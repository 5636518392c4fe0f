"""Helpers for tests that rewrite a graph and compare it with the original in onnxruntime."""

import numpy as np
import onnx

import jitcore
from jitcore.config import TARGETS
from jitcore.graph.editor import Editor
from jitcore.io.reading import from_proto
from jitcore.runtime import Runtime
from tests.traps.judge import session
from tests.traps.kit import feeds, graphs


def editor_of(proto, target=TARGETS["cpu"]):
    return Editor(from_proto(proto), target, Runtime())


def ops(model):
    """The operators in order, subgraphs included and Constant left out."""
    nodes = (node for graph in graphs(model.graph) for node in graph.node)
    return [node.op_type for node in nodes if node.op_type != "Constant"]


def run(model, feed):
    return session(model).run(None, feed)


def assert_same(before, after, runs, rtol=1e-4, atol=1e-5):
    onnx.checker.check_model(after, full_check=True)
    assert [v.name for v in after.graph.output] == [v.name for v in before.graph.output]
    original, result = session(before), session(after)
    for feed in runs:
        for want, got in zip(original.run(None, feed), result.run(None, feed), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
            else:
                np.testing.assert_array_equal(got, want)


def rewrite(model, config=None, **inputs):
    """Optimize without verification, then check the answers. `inputs` are as for `feeds`."""
    result = jitcore.optimize(model, config=config, verify=False)
    assert_same(model, result.model, feeds(**inputs) or [{}])
    return result


def fired(result):
    return {rule for item in result.report.passes for rule in item.rules}


def relative_error(want, got):
    want, got = want.astype(np.float64), got.astype(np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)
