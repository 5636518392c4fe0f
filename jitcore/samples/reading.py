"""Where samples come from: a path, a dict of arrays, or an iterable of dicts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.errors import InvalidType, InvalidValue
from jitcore.io.sources import as_path
from jitcore.samples.fitting import fitted
from jitcore.samples.given import Samples
from jitcore.samples.inputs import Feed, Input, model_inputs
from jitcore.samples.numpy_files import read_numpy
from jitcore.samples.onnx_data_sets import read_data_sets

# A reader returns the feeds at a path, in order, by the file or folder that each came from, and
# nothing if the path is not of its kind. The last reader takes all that is left.
_READERS: tuple[Callable[[Path, list[Input]], dict[str, Feed]], ...] = (read_data_sets, read_numpy)


def read_samples(
    data: str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]], model: ir.Model
) -> Samples:
    """Read a file, a folder, a dict of arrays or an iterable of dicts, for this model."""
    inputs = model_inputs(model)
    given: Mapping[str, Mapping[str, Any]]
    if isinstance(data, str | os.PathLike):
        given = _read_path(data, inputs)
    elif isinstance(data, Iterable) and not (isinstance(data, Mapping) or hasattr(data, "shape")):
        given = _collect(data, inputs)
    else:
        given = _collect([data], inputs)
    return Samples.batched(fitted(given, inputs), model, {})


def _read_path(path: str | os.PathLike[str], inputs: list[Input]) -> dict[str, Feed]:
    if not os.fspath(path):  # Path would take it for the current folder
        raise InvalidValue("the path of the samples is empty; give a file or a folder")
    return next(feeds for read in _READERS if (feeds := read(as_path(path), inputs)))


def _collect(items: Iterable[Any], inputs: list[Input]) -> dict[str, Mapping[str, Any]]:
    given: dict[str, Mapping[str, Any]] = {}
    names = {spec.name for spec in inputs}
    for number, item in enumerate(items, 1):
        if not isinstance(item, Mapping):
            raise InvalidType(
                "samples must be a path, a dict of arrays by input name, or an iterable of such "
                f"dicts; got {type(item).__name__}"
            )
        if not isinstance(items, Sequence):  # a loader may refill one buffer for every batch
            item = {key: _snapshot(item[key]) if key in names else None for key in item}
        given[f"sample {number}"] = item
    if not given:
        raise InvalidValue("the samples are empty; give at least one dict of arrays")
    return given


def _snapshot(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if hasattr(value, "__array__"):
        with suppress(ValueError, TypeError, RuntimeError):  # reported when it is converted
            return np.asarray(value).copy()
    return value
