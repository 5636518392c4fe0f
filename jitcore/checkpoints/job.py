"""Compressing a checkpoint, from its path to the output in place."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from jitcore.checkpoints.architectures import BARE_FILE_REMEDY
from jitcore.checkpoints.layouts import SavedLayout
from jitcore.checkpoints.packed import PackedLayout
from jitcore.checkpoints.writing import Writing, Written
from jitcore.compress import TensorReport
from jitcore.compress.scheme import refuse_graph_overrides
from jitcore.config import Config
from jitcore.errors import InvalidValue, UnsupportedOperation
from jitcore.findings import Finding
from jitcore.findings.weights import CheckpointNote
from jitcore.io.checkpoints import Checkpoint, is_folder, open_checkpoint
from jitcore.io.folders import output_folder
from jitcore.io.sources import StrPath, as_path


@dataclass(frozen=True)
class CompressedCheckpoint:
    """The bytes are those of the shards."""

    output: Path
    bytes_before: int
    bytes_after: int
    tensors: list[TensorReport]
    notes: list[str]


def compress_checkpoint(
    path: Path,
    output: StrPath | None,
    config: Config,
    *,
    enabled: bool,
    executor: Executor | None,
    progress: Callable[[int, int], None],
) -> CompressedCheckpoint:
    """A folder with a config.json comes out for transformers, and all else for `jitcore.load`.

    Unless compression is `enabled` there is nothing to do. That is refused only once the input is
    open, since a fault in the input is the more useful error. `progress` counts megabytes.
    """
    refuse_graph_overrides(config)
    target = _checked_output(path, output)
    with ExitStack() as stack:
        # First, because it restores an input that a killed run was replacing.
        folder = stack.enter_context(output_folder(target)) if is_folder(path) else None
        checkpoint = open_checkpoint(path)
        if not enabled:
            raise UnsupportedOperation(
                f"'{path}' is a safetensors checkpoint, which has no graph to clean, and "
                "compression is off. Ask for it with --weights int8."
            )
        layout = SavedLayout() if checkpoint.config is None else PackedLayout.of(checkpoint, config)
        writing = Writing(checkpoint, layout, config, executor, progress)
        written = writing.to_file(target) if folder is None else writing.to_folder(folder)
    notes: list[str] = [*layout.notes(checkpoint, written.tensors), *_notes(checkpoint, written)]
    before = sum(shard.size for shard in checkpoint.shards)
    return CompressedCheckpoint(target, before, written.size, written.tensors, notes)


def _checked_output(path: Path, output: StrPath | None) -> Path:
    if output is None:
        raise InvalidValue(
            "A checkpoint goes from disk to disk, so it needs an output. To compress tensors in "
            "memory, pass jitcore.load(path) as the model."
        )
    output = as_path(output)
    if output.suffix.lower() == ".onnx":
        graphs = (file for pattern in ("*.onnx", "*/*.onnx") for file in sorted(path.glob(pattern)))
        if graph := next(graphs, None):
            raise InvalidValue(f"'{path}' is a folder. Give a model in it, such as '{graph}'.")
        raise InvalidValue(
            f"'{path}' is a folder or a safetensors file, which does not become ONNX. Give the "
            f"path of an .onnx file, or another name than '{output}'."
        )
    if is_folder(path) and output.suffix == ".safetensors":
        raise InvalidValue(f"A folder comes out as a folder, not as '{output}'. {BARE_FILE_REMEDY}")
    return output


def _notes(checkpoint: Checkpoint, written: Written) -> Iterator[Finding]:
    if written.resumed:
        yield CheckpointNote.RESUMED(resumed=written.resumed, shards=len(checkpoint.shards))
    if checkpoint.left_behind:
        yield CheckpointNote.NOT_COPIED(names=_some(checkpoint.left_behind))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
