"""Measuring a model before and after a pass, so that the report's figures are observed ones."""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.compress.rounding import Stored
from jitcore.graph.nodes import graphs_in, is_op
from jitcore.io.writing import serialized_size
from jitcore.passes.spec import Model
from jitcore.quant import QuantizedTensor
from jitcore.support.garbage import rare_collections


@dataclass(frozen=True)
class Snapshot:
    """A model's size, and a signature of each node and tensor by which a change shows."""

    nbytes: int
    nodes: Mapping[ir.Node, tuple[Any, ...]] = field(default_factory=dict)
    tensors: Mapping[Hashable, Hashable] = field(default_factory=dict)
    wiring: Hashable = None

    def operators(self) -> dict[str, int]:
        """As they were when the snapshot was taken, whatever became of the nodes."""
        return count_operators(signature[0] for signature in self.nodes.values())

    def differs_from(self, other: "Snapshot") -> bool:
        return (self.nodes, self.tensors, self.wiring) != (other.nodes, other.tensors, other.wiring)

    def modified_since(self, earlier: "Snapshot") -> int:
        """Nodes and tensors changed in place, and new nodes that took the place of old ones."""
        added = sum(node not in earlier.nodes for node in self.nodes)
        gone = len(earlier.nodes) - (len(self.nodes) - added)
        nodes = sum(earlier.nodes.get(key, now) != now for key, now in self.nodes.items())
        tensors = sum(earlier.tensors.get(key, now) != now for key, now in self.tensors.items())
        return min(added, gone) + nodes + tensors


def count_operators(identifiers: Iterable[ir.OperatorIdentifier]) -> dict[str, int]:
    """The most frequent first. Only operators outside the standard domain name theirs."""
    counts = Counter(f"{domain}.{op}" if domain else op for domain, op, _ in identifiers)
    return dict(counts.most_common())


@rare_collections()
def take_snapshot(
    model: Model, encoded: Mapping[str, Stored] | None = None, last: Snapshot | None = None
) -> Snapshot:
    """A mapping's `encoded` tensors count as they are saved.

    Finding a graph's size is slow, so it is taken from `last` if nothing has changed since.
    """
    if not isinstance(model, ir.Model):
        stored = {**model, **(encoded or {})}
        signatures: dict[Hashable, Hashable] = {k: _checksum(v) for k, v in stored.items()}
        return Snapshot(sum(tensor.nbytes for tensor in stored.values()), {}, signatures)
    nodes: dict[ir.Node, tuple[Any, ...]] = {}
    tensors: dict[Hashable, Hashable] = {}
    wiring: list[Hashable] = [tuple(model.functions), tuple(model.opset_imports.items())]
    for graph in graphs_in(model.graph):
        tensors.update(
            (value, _identity(value.const_value)) for value in graph.initializers.values()
        )
        wiring.append(tuple(graph.outputs))
        for node in graph:
            wiring.append((node, node.inputs))
            signature = (node.op_identifier(), *map(_identity, node.attributes.values()))
            if is_op(node, "Constant"):
                tensors[node] = signature
            else:
                nodes[node] = signature
    now = Snapshot(0, nodes, tensors, tuple(wiring))
    nbytes = last.nbytes if last and not now.differs_from(last) else serialized_size(model)
    return Snapshot(nbytes, nodes, tensors, now.wiring)


def _identity(item: object) -> tuple[int, object]:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""
    return id(item), item


def _checksum(tensor: np.ndarray | QuantizedTensor) -> Hashable:
    """A pass may write into a mapping's arrays, so their identity says nothing."""
    if isinstance(tensor, QuantizedTensor):
        return _identity(tensor)
    data = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    return tensor.dtype, tensor.shape, zlib.crc32(data.data)
