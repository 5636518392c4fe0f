"""Generated models of any size: a chain of square layers, written one tensor at a time."""

import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

import jitcore
from bench.tools import session

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Chain:
    """`layers` float32 weights of `width` by `width`, by which the input is multiplied in turn."""

    layers: int
    width: int

    @property
    def layer_bytes(self) -> int:
        return 4 * self.width**2

    @property
    def names(self) -> list[str]:
        return [f"layers.{index}.weight" for index in range(self.layers)]

    def weights(self) -> Iterator[Floats]:
        """Shifted windows on one random array: cheap to make, and no two are equal."""
        size = self.width**2
        numbers = np.random.default_rng(0).standard_normal(size + self.layers, np.float32)
        numbers /= self.width**0.5
        for start in range(self.layers):
            yield numbers[start : start + size].reshape(self.width, self.width)

    def input(self) -> Floats:
        return np.random.default_rng(1).standard_normal((1, self.width), np.float32)

    def output(self, weights: Iterator[Floats]) -> Floats:
        x = self.input()
        for weight in weights:
            x = x @ weight
        return x


@dataclass(frozen=True)
class Container:
    """A file format: `write` stores a chain, and `run` computes the output of a stored one."""

    name: str
    filename: str
    write: Callable[[Chain, Path], None]
    run: Callable[[Chain, Path], Floats]


def _write_onnx(chain: Chain, path: Path) -> None:
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as file:
        file.writelines(weight.data for weight in chain.weights())
    values = ["x", *(f"h{index}" for index in range(1, chain.layers)), "y"]
    nodes, tensors = [], []
    for index, name in enumerate(chain.names):
        nodes.append(helper.make_node("MatMul", [values[index], name], [values[index + 1]]))
        tensor = onnx.TensorProto(name=name, dims=[chain.width] * 2)
        tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
        place = {"offset": index * chain.layer_bytes, "length": chain.layer_bytes}
        for key, value in {"location": data.name, **place}.items():
            tensor.external_data.add(key=key, value=str(value))
        tensors.append(tensor)
    x, y = (helper.make_tensor_value_info(n, tensor.FLOAT, ["N", chain.width]) for n in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path.write_bytes(model.SerializeToString())


def _run_onnx(chain: Chain, path: Path) -> Floats:
    output: Floats = session(path).run(None, {"x": chain.input()})[0]
    return output


def _write_safetensors(chain: Chain, path: Path) -> None:
    entries = {
        name: {
            "dtype": "F32",
            "shape": [chain.width] * 2,
            "data_offsets": [index * chain.layer_bytes, (index + 1) * chain.layer_bytes],
        }
        for index, name in enumerate(chain.names)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(weight.data for weight in chain.weights())


def _run_safetensors(chain: Chain, path: Path) -> Floats:
    stored = map(jitcore.load(path).__getitem__, chain.names)
    return chain.output(
        jitcore.dequantize(item) if isinstance(item, jitcore.QuantizedTensor) else item
        for item in stored
    )


CONTAINERS = (
    Container("ONNX", "model.onnx", _write_onnx, _run_onnx),
    Container("safetensors", "model.safetensors", _write_safetensors, _run_safetensors),
)
