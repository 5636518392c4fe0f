"""Shared helpers for the trap cases: the registry, a model builder and seeded data."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

CASES = {}


def case(fn=None, *, lossy=False, random=()):
    """Register a trap. `lossy`: meant for weight compression. `random`: outputs drawn per run."""

    def register(fn):
        if fn.__name__ in CASES:
            raise ValueError(f"two cases are named {fn.__name__}")
        fn.lossy, fn.random = lossy, tuple(random)
        CASES[fn.__name__] = fn
        return fn

    return register(fn) if fn else register


def graphs(graph):
    """Yield a graph and every graph nested in it."""
    yield graph
    for node in graph.node:
        for attr in node.attribute:
            if attr.HasField("g"):
                yield from graphs(attr.g)


def build(text, opset=18, ir=8, domains=None, **weights):
    """Parse ONNX text syntax, add `weights` as initializers and name the nodes as exporters do."""
    imports = ", ".join(f'"{d}": {v}' for d, v in {"": opset, **(domains or {})}.items())
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(tensor(name, value) for name, value in weights.items())
    for i, node in enumerate(n for g in graphs(model.graph) for n in g.node):
        node.name = f"{node.op_type}_{i}"
    return model


def tensor(name, value):
    return numpy_helper.from_array(np.asarray(value), name)


def f32(value):
    return np.array(value, np.float32)


def i64(value):
    return np.array(value, np.int64)


def rand(*shape, seed=0, dtype=np.float32):
    """Standard normal values, fixed by shape and seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def bn(channels, dtype=np.float32):
    """BatchNormalization weights named s, o, m, v, all far from the identity."""
    s, o, m, v = rand(4, channels, seed=99, dtype=dtype)
    return {"s": s + 2, "o": o, "m": m, "v": np.abs(v) + 0.5}


def feeds(**columns):
    """Turn one list per input into one dict per run; a tuple stands for random float32 data."""
    return [
        {
            name: rand(*v, seed=1000 + 100 * run + i) if isinstance(v, tuple) else np.asarray(v)
            for i, (name, v) in enumerate(zip(columns, row, strict=True))
        }
        for run, row in enumerate(zip(*columns.values(), strict=True))
    ]
