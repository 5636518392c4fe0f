"""How the optimizer's time grows with the graph, on generated graphs of two shapes."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import jitcore
from bench.results import Entry, Goal, Result, Row

SIZES = (1_000, 10_000, 100_000)
GROWTH = 12
"""Ten times the nodes may take this many times as long."""

# Ten nodes, with work for every pass.
_BLOCK = """
    s{i} = Shape({x})
    n{i} = Gather(s{i}, first)
    t{i} = Concat<axis = 0>(n{i}, rest)
    r{i} = Reshape({x}, t{i})
    a{i} = Transpose<perm = [0, 2, 1]>(r{i})
    b{i} = Tanh(a{i})
    c{i} = Transpose<perm = [0, 2, 1]>(b{i})
    f{i} = Flatten(c{i})
    m{i} = MatMul(f{i}, w{i})
    y{i} = Mul(m{i}, gain)
"""


def _model(blocks: int, source: Callable[[int], str], ending: str) -> onnx.ModelProto:
    body = "".join(_BLOCK.format(i=i, x=source(i)) for i in range(blocks))
    header = '<ir_version: 8, opset_import: ["": 18]> g (float[N, 6] x) => (float[N, 6] y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} {ending} }}")
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.standard_normal((6, 6), np.float32) for i in range(blocks)}
    others = {"first": np.array([0]), "rest": np.array([2, 3]), "gain": np.array(0.3, np.float32)}
    for name, array in (weights | others).items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def deep(blocks: int) -> onnx.ModelProto:
    """One chain."""
    return _model(blocks, lambda i: f"y{i - 1}" if i else "x", f"y = Neg(y{blocks - 1})")


def wide(blocks: int) -> onnx.ModelProto:
    """Branches that all read the input, and one node that reads them all."""
    return _model(blocks, lambda i: "x", f"y = Sum({', '.join(f'y{i}' for i in range(blocks))})")


def rows() -> Iterator[Row]:
    """The rows, which belong to the `models` suite."""
    for build in (deep, wide):
        yield Row(f"time against nodes, {build.__name__} graph", partial(_measure, build))


def _measure(build: Callable[[int], onnx.ModelProto]) -> Result:
    jitcore.optimize(build(10), verify=False)
    entries = []
    for nodes in SIZES:
        model, times = build(nodes // 10), []
        for _ in range(min(9, SIZES[-1] // nodes // 3) or 1):
            gc.collect()
            start = time.perf_counter()
            after = jitcore.optimize(model, verify=False).report.nodes_after
            times.append(time.perf_counter() - start)
        entries.append(
            Entry(f"{nodes:,} nodes", {"nodes": after, "seconds": float(np.median(times))})
        )

    def growth(small: str, large: str) -> Goal:
        text = f"{large}: time over {small}"
        return Goal(text, lambda of: of[large]["seconds"] / of[small]["seconds"], "at most", GROWTH)

    goals = [growth(a.name, b.name) for a, b in itertools.pairwise(entries)]
    return Result(entries, [goal.judge(entries) for goal in goals])
