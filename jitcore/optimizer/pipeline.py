"""The optimizer's entry points."""

import dataclasses
import os
from typing import Any, Self

from jitcore.config import Config, choose
from jitcore.errors import InvalidType, UnsupportedOperation
from jitcore.optimizer.job import Job
from jitcore.optimizer.report import Result
from jitcore.optimizer.schedule import why_off
from jitcore.optimizer.sources import GraphSource, open_source
from jitcore.passes import Model, Pass, registered_passes
from jitcore.passes.registry import checked
from jitcore.passes.workspace import Progress


class Pipeline:
    """The built-in and registered passes, and any that you add, under one Config."""

    def __init__(self, config: Config | None = None) -> None:
        self.config = _checked_config(config)
        self._passes = registered_passes()

    def add_pass(self, new: Pass) -> Self:
        """Run `new` after the graph passes and before compression, or in its namesake's place."""
        new = checked(new)
        names = [step.name for step in self._passes]
        if new.name in names:
            self._passes[names.index(new.name)] = new
        else:
            self._passes.insert(-1, new)
        return self

    def applicable_passes(self, model: Any) -> list[Pass]:
        """Return the passes that would run on `model`, in order."""
        subject, config = _subject(open_source(model)), self._resolved_config()
        return [
            step
            for step in self._passes
            if not (why_off(step, config) or step.why_not(subject, config))
        ]

    def run(
        self,
        model: Any,
        output: str | os.PathLike[str] | None = None,
        *,
        data: Any = None,
        verify: bool = True,
        benchmark: bool = False,
        external_data: bool | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Optimize `model`, which is never changed. The arguments are those of `optimize`."""
        config = self._resolved_config()
        job = Job(self._passes, config, output, data, verify, benchmark, external_data, progress)
        return job.run(open_source(model))

    def _resolved_config(self) -> Config:
        """Only a pipeline knows which names `skip` may hold."""
        names = [step.name for step in self._passes]
        skip = [name if name in names else choose("pass", name, names) for name in self.config.skip]
        return dataclasses.replace(self.config, skip=skip)


def optimize(
    model: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    config: Config | None = None,
    data: Any = None,
    verify: bool = True,
    benchmark: bool = False,
    external_data: bool | None = None,
    progress: Progress | None = None,
) -> Result:
    """Clean a model's graph, compress its weights if asked, and run the result against it.

    Args:
        model: A path, an onnx.ModelProto, an onnx_ir.Model, or a mapping of names to arrays.
            It is never changed.
        output: Where to write the result. After any failure, a file already there is whole.
        config: What to make. By default, a lossless clean-up.
        data: Real inputs, to calibrate and verify on: an .npz or .npy file, a folder of these, a
            dict of arrays, or an iterable of dicts. Without them, verification generates some.
        verify: Whether to run both models in onnxruntime and compare their outputs.
        benchmark: Whether to time both models too.
        external_data: Whether the weights go into a second file. By default, over 2 GB.
        progress: Called as `progress(stage, done, total)` along the way.

    Raises:
        InvalidModel: The model is missing, damaged or not ONNX.
        UnsupportedOperation: The config cannot be carried out on this model.
        VerificationError: The result differs from the original, and was not written.
    """
    return Pipeline(config).run(
        model,
        output,
        data=data,
        verify=verify,
        benchmark=benchmark,
        external_data=external_data,
        progress=progress,
    )


def apply_pass(step: Pass, model: Any, config: Config | None, **options: Any) -> Result:
    """`Pass.apply`."""
    step, config, source = checked(step), _checked_config(config), open_source(model)
    if not why_off(step, config) and (reason := step.why_not(_subject(source), config)):
        raise UnsupportedOperation(f"{step.name} does not apply here: {reason}.")
    return Job([step], config, **options).run(source)


def _subject(source: GraphSource | dict[str, Any]) -> Model:
    return source.model if isinstance(source, GraphSource) else source


def _checked_config(config: object) -> Config:
    if config is not None and not isinstance(config, Config):
        raise InvalidType(
            f"config must be a jitcore.Config, not {type(config).__name__}. "
            "Make one with Config.preset(name) or Config.from_dict(settings)."
        )
    return config or Config()
