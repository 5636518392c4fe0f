"""ONNX models in and out: checked reads with lazy weights, faithful protos, staged writes.

What the IR looks like where onnx_ir has no form of its own:

- A map, alone or inside a sequence or optional, is a `VerbatimType`, with no dtype or shape.
- A sparse initializer is in `graph.initializers` with `const_value` None. A sparse attribute's
  value is its SparseTensorProto.
- A string attribute that is not UTF-8 is `bytes`.
- In IR 3, initializers are not in `graph.inputs`; they are listed there again on writing.
"""

from jitcore.io.fields import VerbatimType
from jitcore.io.reading import copy_model, file_size, from_proto, read_model
from jitcore.io.writing import StagedModel, serialized_size, stage_model, to_proto

__all__ = [
    "StagedModel",
    "VerbatimType",
    "copy_model",
    "file_size",
    "from_proto",
    "read_model",
    "serialized_size",
    "stage_model",
    "to_proto",
]
