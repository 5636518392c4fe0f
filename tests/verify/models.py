"""Small models in ONNX text syntax."""

import numpy as np
import onnx.parser
import onnx_ir as ir
from onnx import numpy_helper

from jitcore.verify import verify


def build(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def rand(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def check(original, candidate=None, *, samples=None, lossy=False, **options):
    files = (model.SerializeToString() for model in (original, candidate or original))
    return verify(ir.from_proto(original), *files, samples=samples, lossy=lossy, **options)
