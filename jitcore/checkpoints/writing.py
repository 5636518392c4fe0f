"""From an open checkpoint to its output in place: one file, or a folder that can be resumed."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jitcore.checkpoints.layouts import Layout
from jitcore.checkpoints.packed import PackedLayout, finished_config
from jitcore.checkpoints.tasks import Receipt, ShardTask
from jitcore.checkpoints.workers import beacon_in, run_tasks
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
    checkpoint: Checkpoint
    layout: Layout
    config: Config
    executor: Executor | None
    progress: Callable[[int, int], None]

    def to_file(self, output: Path) -> Written:
        with atomic.reporting(output):
            atomic.check_replaceable(output)
            target = atomic.follow_link(output)
        with atomic.staging_folder(target) as staging, beacon_in(staging) as beacon:
            (task,) = self._tasks(beacon)
            (receipt,) = run_tasks([task], self.executor, self.progress)
            with atomic.reporting(output):
                target.parent.mkdir(parents=True, exist_ok=True)
                atomic.publish(task.output, target)
        return Written(receipt.tensors, receipt.size)

    def to_folder(self, folder: OutputFolder) -> Written:
        with beacon_in(folder.work) as beacon:
            tasks = self._tasks(beacon)
            with atomic.reporting(folder.path):
                # To refuse before the work, not after it.
                for source in self._copies().values():
                    SourceFile(source, hold=False)
                self._replaced_files(folder)
                keep = {beacon, *(path for task in tasks for path in (task.output, task.record))}
                _remove(set(folder.work.iterdir()) - keep)
            earlier = [task.finished() for task in tasks]
            pending = [task for task, receipt in zip(tasks, earlier, strict=True) if not receipt]
            fresh = iter(run_tasks(pending, self.executor, self.progress))
        receipts = [receipt or next(fresh) for receipt in earlier]
        tensors = [tensor for receipt in receipts for tensor in receipt.tensors]
        with atomic.reporting(folder.path):
            replaced = self._replaced_files(folder)
            staged = self._stage_descriptions(folder.work / "small", receipts, tensors)
            for name, source in self._copies().items():
                # An equal file of the user's stays theirs, so that no later run removes it.
                if name in replaced or not (folder.path / name).exists():
                    staged[name] = folder.work / "small" / name
                    atomic.write_atomically(staged[name], _pieces_of(SourceFile(source)))
            staged |= {task.shard.name: task.output for task in tasks}
            if self._is_lone_shard_to_rename():
                staged[files.SINGLE] = staged.pop(tasks[0].shard.name)
            folder.publish(staged, replaced)
        return Written(tensors, sum(r.size for r in receipts), len(tasks) - len(pending))

    def _tasks(self, beacon: Path) -> list[ShardTask]:
        shards = self.checkpoint.shards
        return [ShardTask(shard, self.layout, self.config, beacon) for shard in shards]

    def _is_lone_shard_to_rename(self) -> bool:
        return isinstance(self.layout, PackedLayout) and self._index_name() is None

    def _index_name(self) -> str | None:
        if not isinstance(self.layout, PackedLayout):
            return self.checkpoint.index
        names = [shard.name for shard in self.checkpoint.shards]
        is_sharded = len(names) > 1 or self.checkpoint.index
        return files.INDEX if is_sharded else None

    def _copies(self) -> dict[str, Path]:
        source, names = self.checkpoint.folder, self.checkpoint.companions
        assert source is not None
        return {name: source / name for name in names if name != files.CONFIG}

    def _replaced_files(self, folder: OutputFolder) -> list[str]:
        checkpoint, copies = self.checkpoint, self._copies()
        assert checkpoint.folder is not None
        shards = [shard.name for shard in checkpoint.shards]
        own = [*shards, files.CONFIG, *filter(None, [checkpoint.index])]
        names = [*shards, *copies, *filter(None, [self._index_name()])]
        in_place = checkpoint.folder.samefile(folder.path)
        return folder.replaced_files(names, copies, own if in_place else [])

    def _stage_descriptions(
        self, staging: Path, receipts: Sequence[Receipt], tensors: Sequence[TensorReport]
    ) -> dict[str, Path]:
        made: dict[str, Any] = {}
        if index := self._index_name():
            shards = zip(self.checkpoint.shards, receipts, strict=True)
            homes = {key: shard.name for shard, receipt in shards for key in receipt.keys}
            total = sum(tensor.bytes_after for tensor in tensors)
            made[index] = {"metadata": {"total_size": total}, "weight_map": homes}
        if isinstance(self.layout, PackedLayout):
            model_config, architecture = self.checkpoint.config or {}, self.layout.architecture
            made[files.CONFIG] = finished_config(model_config, architecture, tensors)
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
