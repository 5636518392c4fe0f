"""The kinds of model that the optimizer takes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from jitcore.errors import InvalidType
from jitcore.graph.interface import check_nodes
from jitcore.io import hub
from jitcore.io.checkpoints import is_checkpoint
from jitcore.io.reading import copy_model, data_locations, file_size, from_proto, read_model
from jitcore.io.sources import as_path
from jitcore.io.writing import serialized_size
from jitcore.passes.spec import Tensors
from jitcore.quant import QuantizedTensor
from jitcore.support.arrays import as_array


@dataclass(frozen=True)
class GraphSource:
    """An ONNX model as it was given. Passes work on copies of `model`."""

    model: ir.Model
    path: Path | None = None
    is_proto: bool = False

    def size(self) -> int:
        return serialized_size(self.model) if self.path is None else file_size(self.path)


Source = GraphSource | Tensors | Path


def open_source(given: object) -> Source:
    """Read and check a model, or copy a mapping's arrays. A checkpoint stays a path."""
    if isinstance(given, Mapping):
        return as_tensors(given, copy=True)
    if isinstance(given, str | os.PathLike):
        path, holds_no_graph = locate(given)
        if holds_no_graph:
            return path
        source = GraphSource(read_model(path), path.absolute())
    elif isinstance(given, onnx.ModelProto):
        source = GraphSource(from_proto(given), is_proto=True)
    elif isinstance(given, ir.Model):
        source = GraphSource(copy_model(given))
    else:
        hint = " Export it with torch.onnx.export." if hasattr(given, "state_dict") else ""
        raise InvalidType(
            "A model must be a path, an onnx.ModelProto, an onnx_ir.Model or a mapping of names "
            f"to arrays, not {type(given).__name__}.{hint}"
        )
    check_nodes(source.model)
    return source


def locate(given: str | os.PathLike[str]) -> tuple[Path, bool]:
    """Return the model's path on this machine, and whether it is a checkpoint."""
    hub.refuse_web_address(given)
    path = as_path(given)
    if hub.is_hub_address(path):
        path = hub.download(os.fsdecode(given), data_locations)
    return path, is_checkpoint(path)


def as_tensors(given: Mapping[Any, Any], *, copy: bool) -> Tensors:
    tensors: Tensors = {}
    for name, value in given.items():
        if not isinstance(name, str):
            raise InvalidType(f"A tensor's name must be a string, not {name!r}.")
        if not isinstance(value, QuantizedTensor):
            array = as_array(value, f"Tensor {name!r}")
            if array.dtype.kind in "OSU":
                raise InvalidType(f"Tensor {name!r} must be numeric, not {type(value).__name__}.")
            value = np.array(array, order="C") if copy else array
        tensors[name] = value
    return tensors
