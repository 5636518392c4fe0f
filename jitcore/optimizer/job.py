"""The arguments of one call of the optimizer, checked."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Literal

from jitcore.config import Config
from jitcore.errors import InvalidType, UnsupportedOperation
from jitcore.io.spill import Spill
from jitcore.passes.spec import Context, PassSpec
from jitcore.runtime import Runtime
from jitcore.support.progress import Progress, no_progress


@dataclass(frozen=True)
class Job:
    """What to make, and how to run. `optimize` describes the fields."""

    passes: Sequence[PassSpec]
    config: Config
    output: str | os.PathLike[str] | None = None
    data: Any = None
    verify: bool = True
    benchmark: bool = False
    external_data: bool | None = None
    executor: Executor | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.output, str | os.PathLike | None):
            hint = " Pass it as config=." if isinstance(self.output, Config) else ""
            raise InvalidType(f"output must be a path, not {type(self.output).__name__}.{hint}")
        if self.progress is not None and not callable(self.progress):
            raise InvalidType(
                f"progress must be a function of (stage, done, total), not {self.progress!r}."
            )
        if not isinstance(self.executor, Executor | None):
            hint = " Pass client.get_executor()." if hasattr(self.executor, "get_executor") else ""
            raise InvalidType(
                "executor must be a concurrent.futures.Executor, "
                f"not {type(self.executor).__name__}.{hint}"
            )

    def context(self, spill: Spill | None = None) -> Context:
        """This makes the run's one Runtime."""
        return Context(self.config, Runtime(), spill, self.progress or no_progress)

    def refuse_graph_settings(self, kind: Literal["mapping", "checkpoint"]) -> None:
        config = self.config
        given = {
            "data": self.data is not None,
            "benchmark": self.benchmark,
            "external_data": self.external_data,
            "max_error": config.max_error is not None,
            "activations": config.activations,
            "opset": config.opset,
            "input_shapes": config.input_shapes,
        }
        if kind == "checkpoint":
            given |= {
                "metric": config.metric != Config().metric,
                "integer_matmul": config.integer_matmul is not None,
                "scales in overrides": any("scales" in item for item in config.overrides.values()),
            }
        if unfit := [name for name, is_given in given.items() if is_given]:
            raise UnsupportedOperation(
                f"A {kind} has no graph, so it cannot take {', '.join(unfit)}. Leave that out, or "
                "export the model to ONNX."
            )


def checked_config(config: object) -> Config:
    if config is not None and not isinstance(config, Config):
        raise InvalidType(
            f"config must be a jitcore.Config, not {type(config).__name__}. "
            "Make one with Config.preset(name) or Config.from_dict(settings)."
        )
    return config or Config()
