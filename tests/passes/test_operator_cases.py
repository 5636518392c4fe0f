"""ONNX's own operator cases, as they are and with their inputs made constant."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import jitcore
from jitcore.graph.evaluate import is_deterministic
from jitcore.io.reading import from_proto
from jitcore.runtime import RunError, Runtime
from tests.graphs import editor_of, ops

RUNTIME = Runtime(threads=1)


def run(model, feed):
    with RUNTIME.session(model.SerializeToString(), optimize=False) as session:
        return session.run(feed)


@pytest.fixture(scope="module")
def cases():
    """Each case that onnxruntime runs, with its feed and onnxruntime's answers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    runnable = []
    for case in collected:
        model, given = case.model, case.data_sets[0][0]
        arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in given]
        # The expanded cases repeat the others with hundreds of nodes each.
        if "expanded" in case.name or not all(
            isinstance(x, np.ndarray | np.generic) for x in arrays
        ):
            continue
        for imported in model.opset_import:
            if not imported.domain:
                imported.version = min(imported.version, RUNTIME.max_opset)
        feed = {
            value.name: np.asarray(x) for value, x in zip(model.graph.input, arrays, strict=True)
        }
        try:
            answers = run(model, feed)
        except RunError:
            continue
        if all(map(is_deterministic, from_proto(model).graph)):
            runnable.append((case.name, model, feed, answers))
    assert len(runnable) > 1000
    return runnable


def assert_equal(want, got, name):
    if not isinstance(want, np.ndarray):
        assert repr(want) == repr(got), name
        return
    assert (want.dtype, want.shape) == (got.dtype, got.shape), name
    if want.dtype.kind in "OUiub":
        np.testing.assert_array_equal(got, want, name)
    else:
        np.testing.assert_allclose(got.astype(float), want.astype(float), 1e-6, err_msg=name)


@pytest.mark.slow
def test_constant_inputs_keep_every_answer_and_most_fold_completely(cases):
    folded = 0
    for name, model, feed, answers in cases:
        fixed = onnx.ModelProto()
        fixed.CopyFrom(model)
        fixed.ir_version = max(fixed.ir_version, 4)
        del fixed.graph.input[:]
        fixed.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in feed.items())
        result = jitcore.optimize(fixed, verify=False)
        assert not result.report.rules_left_out, name
        for key, got in run(result.model, {}).items():
            assert_equal(answers[key], got, name)
        folded += not ops(result.model)
    print(f"{folded} of {len(cases)} fold completely")
    assert folded >= 0.8 * len(cases)


def test_every_fact_is_true(cases):
    for name, model, _, answers in cases:
        editor = editor_of(model)
        for value in editor.model.graph.outputs:
            shape, actual = editor.fact(value).shape, answers[value.name]
            if shape is not None and isinstance(actual, np.ndarray):
                pairs = zip(shape, actual.shape, strict=True)
                assert all(a == b for a, b in pairs if isinstance(a, int)), name
