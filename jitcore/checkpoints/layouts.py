"""What a layout of compressed shards must supply, and jitcore's own: that of `jitcore.save`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jitcore.compress import TensorReport
from jitcore.compress.mappings import plan_saved
from jitcore.compress.rounding import Stored
from jitcore.compress.scheme import Scheme
from jitcore.config import Config
from jitcore.findings import Finding
from jitcore.findings.weights import CheckpointNote
from jitcore.formats import Array
from jitcore.io.checkpoints import Checkpoint
from jitcore.io.safetensors_file import Spec
from jitcore.io.tensors import Parts, make_index, quantized_arrays
from jitcore.quant import QuantizedTensor

Keys = dict[tuple[str, str], str]
"""The key in the file of each tensor's array in each role."""


class ShardLayout(Protocol):
    """Which tensors a kind of output takes, and how it stores them once they are rounded."""

    leaves_zeros_alone: bool
    """Whether a tensor of zeros is copied, and not compressed."""

    @property
    def key(self) -> str:
        """Unlike that of any layout with other bytes. Runs resume only while it stays the same."""

    def plan(self, name: str, spec: Spec, scheme: Scheme, config: Config) -> tuple[Scheme, Parts]:
        """What a tensor will be stored as. An Array among the parts is final. Raises Unfit."""

    def arrays(self, rounded: Stored, dtype: np.dtype[Any]) -> Mapping[str, Array]:
        """The share of each part that some rows of a `dtype` tensor fill. May change `rounded`."""

    def loaded_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The type that a compressed tensor of this type comes back in."""

    def scale_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The type that the float32 scales of a tensor of this type are stored in."""

    def index(self, tensors: Mapping[str, Parts]) -> tuple[Keys, dict[str, str]]:
        """The keys, and the shard's metadata."""

    def file_names(self, checkpoint: Checkpoint) -> tuple[list[str], str | None]:
        """What the output's shards are called, and its index if it has one."""

    def documents(self, checkpoint: Checkpoint, tensors: Sequence[TensorReport]) -> dict[str, Any]:
        """The JSON files that describe the output, by name, but for the index."""

    def notes(self, checkpoint: Checkpoint, tensors: Sequence[TensorReport]) -> Iterator[Finding]:
        """What a user must know to load the output."""


class SavedLayout:
    """Byte for byte what `optimize` writes for a mapping of the same tensors."""

    leaves_zeros_alone = True
    key = "SavedLayout()"

    def plan(self, name: str, spec: Spec, scheme: Scheme, config: Config) -> tuple[Scheme, Parts]:
        return plan_saved(spec, scheme, config)

    def arrays(self, rounded: Stored, dtype: np.dtype[Any]) -> Mapping[str, Array]:
        if isinstance(rounded, QuantizedTensor):
            return quantized_arrays(rounded)
        return {"array": rounded}

    def loaded_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype

    def scale_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def index(self, tensors: Mapping[str, Parts]) -> tuple[Keys, dict[str, str]]:
        return make_index(tensors)

    def file_names(self, checkpoint: Checkpoint) -> tuple[list[str], str | None]:
        return [shard.name for shard in checkpoint.shards], checkpoint.index

    def documents(self, checkpoint: Checkpoint, tensors: Sequence[TensorReport]) -> dict[str, Any]:
        return {}

    def notes(self, checkpoint: Checkpoint, tensors: Sequence[TensorReport]) -> Iterator[Finding]:
        yield CheckpointNote.OWN_FORMAT()
