"""A shard as a task that any process with the same storage can run, any number of times."""

import dataclasses
import hashlib
import json
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jitcore
from jitcore.checkpoints.layouts import Layout
from jitcore.checkpoints.planning import plan_shard
from jitcore.checkpoints.streaming import compress_shard
from jitcore.compress import TensorReport
from jitcore.config import Config
from jitcore.errors import InvalidModel, UnsupportedOperation
from jitcore.io.atomic import reporting
from jitcore.io.checkpoints import Shard, stamp_of
from jitcore.io.folders import read_record, write_record
from jitcore.io.safetensors_file import SafetensorsFile


class Receipt(NamedTuple):
    """What a finished shard holds."""

    tensors: list[TensorReport]
    keys: list[str]
    size: int


@dataclass(frozen=True)
class ShardTask:
    """Its files are named after all that decides their bytes, so a stale one is never taken."""

    shard: Shard
    layout: Layout
    config: Config
    beacon: Path
    """A file of this run alone, in the folder for the results. A worker must see it."""
    version: str = jitcore.__version__

    @property
    def output(self) -> Path:
        shard, settings = self.shard, self.config.to_dict()
        recipe = self.version, str(shard.path), shard.stamp, repr(self.layout), settings
        digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
        return self.beacon.with_name(f"{digest[:32]}.shard")

    @property
    def record(self) -> Path:
        return self.output.with_suffix(".json")

    def finished(self) -> Receipt | None:
        """The receipt, if this run or an earlier one completed the shard."""
        with suppress(OSError, KeyError, TypeError):
            record = read_record(self.record)
            if record["size"] == self.output.stat().st_size:
                tensors = [TensorReport(**fields) for fields in record["tensors"]]
                return Receipt(tensors, record["keys"], record["size"])
        return None

    def run(self, progress: Callable[[int], None] = lambda done: None) -> Receipt:
        self._check_worker()
        if receipt := self.finished():
            return receipt
        source = SafetensorsFile(self.shard.path)
        self._check_input()
        plans = plan_shard(self.shard, self.layout, self.config)
        # A worker that was given up for dead may still be writing its own attempt.
        attempt = self.beacon.with_name(f"{uuid.uuid4().hex}.part")
        with reporting(self.beacon.parent.parent / self.shard.name):
            try:
                tensors, keys = compress_shard(source, plans, self.layout, attempt, progress)
                size = attempt.stat().st_size
                self._check_worker()
                attempt.replace(self.output)
            finally:
                attempt.unlink(missing_ok=True)
        fields = [dataclasses.asdict(tensor) for tensor in tensors]
        write_record(self.record, tensors=fields, keys=keys, size=size)
        return Receipt(tensors, keys, size)

    def _check_worker(self) -> None:
        worker = f"The worker on {socket.gethostname()}"
        if self.version != jitcore.__version__:
            raise UnsupportedOperation(
                f"{worker} has jitcore {jitcore.__version__}. Install {self.version} there."
            )
        for needed, shown in ((self.beacon, self.beacon.parent.parent), (self.shard.path,) * 2):
            if not needed.exists():
                raise UnsupportedOperation(
                    f"{worker} cannot see '{shown}'. Put the input and the output on storage that "
                    "all workers share, under the same paths."
                )

    def _check_input(self) -> None:
        if stamp_of(self.shard.path) != self.shard.stamp:
            raise InvalidModel(
                f"'{self.shard.path}' changed during the run, or is another file on "
                f"{socket.gethostname()}. Run again, on storage that all workers share."
            )
