"""Compressing a checkpoint, from its path to the output in place: a file, or a resumable folder."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from jitcore.checkpoints.architectures import BARE_FILE_REMEDY
from jitcore.checkpoints.layouts import ShardLayout
from jitcore.checkpoints.packed import PackedLayout
from jitcore.checkpoints.tasks import ShardResult, ShardTask
from jitcore.checkpoints.workers import marker_in, run_shards
from jitcore.compress import TensorReport
from jitcore.compress.scheme import refuse_graph_overrides
from jitcore.config import Config
from jitcore.errors import InvalidValue, UnsupportedOperation
from jitcore.findings.weights import CheckpointNote
from jitcore.io import atomic
from jitcore.io import checkpoint_files as files
from jitcore.io.checkpoints import Checkpoint, is_folder, open_checkpoint
from jitcore.io.folders import OutputFolder, output_folder
from jitcore.io.sources import SourceFile, StrPath, as_path
from jitcore.support.text import listed

_COPY_BYTES = 4 << 20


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
        layout = ShardLayout() if checkpoint.config is None else PackedLayout.of(checkpoint, config)
        writer = _Writer(checkpoint, layout, config, executor, progress)
        results, resumed = writer.to_folder(folder) if folder else ([writer.to_file(target)], 0)
    tensors = [tensor for result in results for tensor in result.tensors]
    notes: list[str] = list(layout.notes(checkpoint, tensors))
    if resumed:
        notes.append(CheckpointNote.RESUMED(resumed=resumed, shards=len(results)))
    if checkpoint.left_behind:
        notes.append(CheckpointNote.NOT_COPIED(names=listed(checkpoint.left_behind, 8)))
    before = sum(shard.size for shard in checkpoint.shards)
    return CompressedCheckpoint(target, before, sum(r.size for r in results), tensors, notes)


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


@dataclass(frozen=True)
class _Writer:
    """Shards are compressed in a hidden folder, and move into place only when all are done."""

    checkpoint: Checkpoint
    layout: ShardLayout
    config: Config
    executor: Executor | None
    progress: Callable[[int, int], None]

    def to_file(self, output: Path) -> ShardResult:
        target = atomic.target_of(output)
        with atomic.staging_folder(target) as staging, marker_in(staging) as marker:
            (task,) = self._tasks(marker)
            (result,) = run_shards([task], self.executor, self.progress)
            with atomic.reporting(output):
                atomic.publish(task.output, target)
        return result

    def to_folder(self, folder: OutputFolder) -> tuple[list[ShardResult], int]:
        """Also returns how many of the shards an earlier run had finished."""
        with marker_in(folder.work) as marker:
            tasks = self._tasks(marker)
            with atomic.reporting(folder.path):
                # Refuse before the work: a file that cannot be copied, or one that is in the way.
                for source in self._copies().values():
                    SourceFile(source, hold=False)
                self._replaced_files(folder)
                keep = {marker, *(path for task in tasks for path in (task.output, task.record))}
                _remove(set(folder.work.iterdir()) - keep)
            earlier = [task.finished() for task in tasks]
            pending = [task for task, result in zip(tasks, earlier, strict=True) if not result]
            fresh = iter(run_shards(pending, self.executor, self.progress))
        results = [result or next(fresh) for result in earlier]
        with atomic.reporting(folder.path):
            replaced = self._replaced_files(folder)
            staged = self._stage_documents(folder.work / "small", results)
            for name, source in self._copies().items():
                # An equal file of the user's stays theirs, so that no later run removes it.
                if name in replaced or not (folder.path / name).exists():
                    staged[name] = folder.work / "small" / name
                    atomic.write_atomically(staged[name], _pieces_of(SourceFile(source)))
            names, _ = self.layout.file_names(self.checkpoint)
            staged |= {name: task.output for name, task in zip(names, tasks, strict=True)}
            folder.publish(staged, replaced)
        return results, len(tasks) - len(pending)

    def _tasks(self, marker: Path) -> list[ShardTask]:
        shards = self.checkpoint.shards
        return [ShardTask(shard, self.layout, self.config, marker) for shard in shards]

    def _copies(self) -> dict[str, Path]:
        """The files that go into the output as they are, such as the tokenizer's."""
        source, names = self.checkpoint.folder, self.checkpoint.companions
        assert source is not None
        return {name: source / name for name in names if name != files.CONFIG}

    def _replaced_files(self, folder: OutputFolder) -> list[str]:
        """The files that must make way. Raises if one is neither the input's nor jitcore's."""
        checkpoint, copies = self.checkpoint, self._copies()
        assert checkpoint.folder is not None
        shards = [shard.name for shard in checkpoint.shards]
        own = [*shards, files.CONFIG, *filter(None, [checkpoint.index])]
        written, index = self.layout.file_names(checkpoint)
        names = [*written, *copies, *filter(None, [index])]
        in_place = checkpoint.folder.samefile(folder.path)
        return folder.replaced_files(names, copies, own if in_place else [])

    def _stage_documents(self, staging: Path, results: Sequence[ShardResult]) -> dict[str, Path]:
        tensors = [tensor for result in results for tensor in result.tensors]
        made = self.layout.documents(self.checkpoint, tensors)
        names, index = self.layout.file_names(self.checkpoint)
        if index:
            shards = zip(names, results, strict=True)
            homes = {key: name for name, result in shards for key in result.keys}
            total = sum(tensor.bytes_after for tensor in tensors)
            made[index] = {"metadata": {"total_size": total}, "weight_map": homes}
        for name, content in made.items():
            atomic.write_atomically(staging / name, f"{json.dumps(content, indent=2)}\n".encode())
        return {name: staging / name for name in made}


def _pieces_of(file: SourceFile) -> Iterator[memoryview]:
    for start in range(0, file.size, _COPY_BYTES):
        yield file.read(start, min(_COPY_BYTES, file.size - start)).data


def _remove(leftovers: set[Path]) -> None:
    for path in leftovers:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
