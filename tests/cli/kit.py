"""Running the command, and small models for it."""

import onnx
from typer.testing import CliRunner

from jitcore.cli.app import app
from tests.traps.kit import build, graphs, rand


def jitcore(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def layers(output="y"):
    return build(
        f"""(float[N,64] x) => (float[N,64] {output}) {{
        a = MatMul(x, w)
        b = Tanh(a)
        {output} = MatMul(b, v)
    }}""",
        w=rand(64, 64) / 8,
        v=rand(64, 64, seed=1),
    )


def renamed(model: onnx.ModelProto, **names: str):
    for graph in graphs(model.graph):
        for item in (*graph.input, *graph.output, *graph.initializer):
            item.name = names.get(item.name, item.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
    return model
