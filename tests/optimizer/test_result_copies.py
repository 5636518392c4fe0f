"""A result whose weights are on disk can be copied, pickled and let go."""

import copy
import gc
import os
import pickle
import sys

import onnx
import onnx_ir as ir
import pytest

import jitcore
from jitcore.io.weights import FileTensor
from tests.optimizer.test_pipeline import network


@pytest.fixture
def optimize(tmp_path, monkeypatch):
    monkeypatch.setattr("jitcore.io.spill.MEMORY_BYTES", 0)

    def run(weights):
        onnx.save(network(), path := tmp_path / "model.onnx")
        result = jitcore.optimize(path, path, config=jitcore.Config(weights=weights), verify=False)
        path.unlink()
        return result

    return run


def on_disk(model):
    return [n for n, v in model.graph.initializers.items() if isinstance(v.const_value, FileTensor)]


@pytest.mark.parametrize("weights", [None, "float16"])
def test_copies_and_pickles_outlive_the_result(optimize, weights):
    result = optimize(weights)
    expected = ir.to_proto(result.model)
    copied, pickled = copy.deepcopy(result.model), pickle.dumps(result)
    assert on_disk(copied) == on_disk(result.model) != []
    del result
    gc.collect()
    assert ir.to_proto(copied) == expected
    del copied
    gc.collect()
    assert ir.to_proto(pickle.loads(pickled).model) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="no list of open files")
def test_no_file_stays_open(optimize):
    counts = []
    for _ in range(2):
        optimize("int8")
        gc.collect()
        counts.append(len(os.listdir("/dev/fd")))  # noqa: PTH208
    assert counts[0] == counts[1]
