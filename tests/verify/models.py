"""Small models in ONNX text syntax."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

from jitcore.io.reading import read_model
from jitcore.runtime import Runtime
from jitcore.verify import Runnable, verify

CPU = Runtime()


def build(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def rand(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@contextmanager
def runnable(model):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        with Runnable(read_model(path), path) as loaded:
            yield loaded


def check(original, result=None, *, runtime=CPU, samples=None, lossy=False, **options):
    with runnable(original) as before, runnable(result or original) as after:
        return verify(runtime, before, after, samples=samples, lossy=lossy, **options)


def watched(on_session):
    """A runtime that passes each new session, its model's bytes and its options to a function."""

    class Watched(Runtime):
        def session(self, path, **options):
            session = super().session(path, **options)
            on_session(session, path.read_bytes(), options)
            return session

    return Watched()
