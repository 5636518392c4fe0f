"""From an open checkpoint to its output in place: one file, or a folder that can be resumed."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jitcore.checkpoints.layouts import ShardLayout
from jitcore.checkpoints.tasks import ShardResult, ShardTask
from jitcore.checkpoints.workers import marker_in, run_shards
from jitcore.compress import TensorReport
from jitcore.config import Config
from jitcore.io import atomic
from jitcore.io import checkpoint_files as files
from jitcore.io.checkpoints import Checkpoint
from jitcore.io.folders import OutputFolder
from jitcore.io.sources import SourceFile

_COPY_BYTES = 4 << 20


class Written(NamedTuple):
    """`size` is that of the shards, and `resumed` counts those of an earlier run."""

    tensors: list[TensorReport]
    size: int
    resumed: int = 0


@dataclass(frozen=True)
class Writing:
    """Shards are compressed in a hidden folder, and move into place only when all are done."""

    checkpoint: Checkpoint
    layout: ShardLayout
    config: Config
    executor: Executor | None
    progress: Callable[[int, int], None]

    def to_file(self, output: Path) -> Written:
        with atomic.reporting(output):
            atomic.check_replaceable(output)
            target = atomic.follow_link(output)
        with atomic.staging_folder(target) as staging, marker_in(staging) as marker:
            (task,) = self._tasks(marker)
            (result,) = run_shards([task], self.executor, self.progress)
            with atomic.reporting(output):
                target.parent.mkdir(parents=True, exist_ok=True)
                atomic.publish(task.output, target)
        return Written(result.tensors, result.size)

    def to_folder(self, folder: OutputFolder) -> Written:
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
        tensors = [tensor for result in results for tensor in result.tensors]
        with atomic.reporting(folder.path):
            replaced = self._replaced_files(folder)
            staged = self._stage_documents(folder.work / "small", results, tensors)
            for name, source in self._copies().items():
                # An equal file of the user's stays theirs, so that no later run removes it.
                if name in replaced or not (folder.path / name).exists():
                    staged[name] = folder.work / "small" / name
                    atomic.write_atomically(staged[name], _pieces_of(SourceFile(source)))
            names, _ = self.layout.file_names(self.checkpoint)
            staged |= {name: task.output for name, task in zip(names, tasks, strict=True)}
            folder.publish(staged, replaced)
        return Written(tensors, sum(r.size for r in results), len(tasks) - len(pending))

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

    def _stage_documents(
        self, staging: Path, results: Sequence[ShardResult], tensors: Sequence[TensorReport]
    ) -> dict[str, Path]:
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
