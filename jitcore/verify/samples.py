"""Reading the user's samples, and fitting them to a model's inputs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.errors import InvalidType, InvalidValue
from jitcore.verify.batches import Split, split
from jitcore.verify.files import read_path, require_inputs
from jitcore.verify.interface import Feed, Input, Shapes, bracketed, is_float, model_inputs

_HELD_OUT = 3 / 8
_CONVERT = "convert them as the model's preprocessing does"


@dataclass(frozen=True, eq=False)
class Samples:
    """Checked samples, in the model's element types."""

    batches: tuple[Feed, ...]  # what to run: modest batches, where it is safe to split
    whole: tuple[Feed, ...]  # the same, split only where the model's fixed axes demand it
    first: Feed  # one sample, where it is safe to split
    counts: tuple[int, ...]  # the samples in each batch
    fixed: Shapes

    @property
    def count(self) -> int:
        return sum(self.counts)

    def with_shapes(self, model: ir.Model, input_shapes: Shapes) -> "Samples":
        """Return these samples for a model whose axes have been fixed."""
        given = {f"sample {number}": feed for number, feed in enumerate(self.whole, 1)}
        return _fit(given, model, input_shapes) if input_shapes else self

    def split(self, model: ir.Model) -> tuple["Samples", "Samples"] | None:
        """Return samples to calibrate on, and the last three eighths to hold out.

        A feed that cannot be divided goes to one side whole. None if it is the only one.
        """
        splits = _splits(self.whole, model, self.fixed)
        aim = self.count - max(1, int(self.count * _HELD_OUT))
        cuts = [cut for cut in _cuts(splits) if 0 < cut < self.count]
        if not cuts:
            return None
        cut = min(cuts, key=lambda cut: abs(cut - aim))
        return self._range(model, splits, 0, cut), self._range(model, splits, cut, self.count)

    def head(self, model: ir.Model, count: int) -> "Samples":
        """Return the first `count` samples: at least one, and the rest of an indivisible feed."""
        if count >= self.count:
            return self
        splits = _splits(self.whole, model, self.fixed)
        return self._range(model, splits, 0, next(cut for cut in _cuts(splits) if cut >= count))

    def _range(self, model: ir.Model, splits: list[Split], start: int, stop: int) -> "Samples":
        feeds, offset = [], 0
        for each in splits:
            if start < offset + each.count and offset < stop:
                feeds.append(each.part(max(start - offset, 0), stop - offset))
            offset += each.count
        return _batched(feeds, model, self.fixed)


def read_samples(
    data: str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]], model: ir.Model
) -> Samples:
    """Read a file, a folder, a dict of arrays or an iterable of dicts, for this model."""
    inputs = model_inputs(model)
    if isinstance(data, str | os.PathLike):
        return _fit(read_path(data, inputs), model, {})
    many = isinstance(data, Iterable) and not (isinstance(data, Mapping) or hasattr(data, "shape"))
    return _fit(_collect(data if many else [data], inputs), model, {})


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


def _fit(given: Mapping[str, Mapping[str, Any]], model: ir.Model, fixed: Shapes) -> Samples:
    """Check and convert feeds, which are keyed by what an error calls them."""
    inputs = model_inputs(model, fixed)
    whole = []
    for place, item in given.items():
        require_inputs(inputs, item, f"{place} has" if len(given) > 1 else "the samples have")
        try:
            whole += _feeds(item, [spec for spec in inputs if item.get(spec.name) is not None])
        except InvalidValue as error:
            if len(given) == 1:
                raise
            raise InvalidValue(f"in {place}, {error}") from error
        if unset := [spec.name for spec in inputs if spec.required and item[spec.name] is None]:
            raise InvalidValue(f"the sample for {unset[0]!r} is None; give an array")
    values = [value for feed in whole for value in feed.values()]
    if values and all(isinstance(value, np.ndarray) and not value.size for value in values):
        raise InvalidValue("the samples are empty; give at least one")
    return _batched(whole, model, fixed)


def _batched(whole: Sequence[Feed], model: ir.Model, fixed: Shapes) -> Samples:
    splits = _splits(whole, model, fixed)
    batches = tuple(batch for each in splits for batch in each.batches)
    counts = tuple(count for each in splits for count in each.counts)
    return Samples(batches, tuple(whole), splits[0].part(0, 1), counts, fixed)


def _splits(whole: Sequence[Feed], model: ir.Model, fixed: Shapes) -> list[Split]:
    inputs = model_inputs(model, fixed)
    return [split(feed, inputs, model) for feed in whole]


def _cuts(splits: list[Split]) -> Iterator[int]:
    """Yield the numbers of samples after which they can be divided, in rising order."""
    offset = 0
    for each in splits:
        yield from range(offset + (1 if each.axes else each.count), offset + each.count + 1)
        offset += each.count


def _feeds(item: Mapping[str, Any], inputs: list[Input]) -> list[Feed]:
    """Return one feed, or several when an array holds more samples than its input takes."""
    columns = {spec.name: _column(item[spec.name], spec) for spec in inputs}
    counts = {name: len(column) for name, column in columns.items() if len(column) > 1}
    if len(set(counts.values())) > 1:
        raise InvalidValue(f"the inputs have different numbers of samples: {counts}")
    count = max(counts.values(), default=1)
    for spec in inputs:
        if spec.name not in counts:
            (value,) = columns[spec.name]
            open_batch = spec.dims and not spec.sequence and not isinstance(spec.dims[0], int)
            per_sample = count > 1 and open_batch and len(value) == count
            columns[spec.name] = np.split(value, count) if per_sample else [value] * count
    return [{name: column[i] for name, column in columns.items()} for i in range(count)]


def _column(value: Any, spec: Input) -> list[Any]:
    if spec.dtype is None:
        return [value]
    if not spec.sequence:
        return _shaped(_converted(value, spec.name, spec.dtype), spec)
    if not isinstance(value, list | tuple) and not np.ndim(value):
        raise InvalidValue(f"the input {spec.name!r} is a sequence; give a list of arrays")
    return [[_converted(item, spec.name, spec.dtype) for item in value]]


def _shaped(array: np.ndarray, spec: Input) -> list[np.ndarray]:
    dims = spec.dims
    if dims is None:
        return [array]

    def fits(shape: tuple[int, ...]) -> bool:
        return len(shape) == len(dims) and all(
            size == dim for size, dim in zip(shape, dims, strict=True) if isinstance(dim, int)
        )

    if fits(array.shape):
        return [array]
    if fits((1, *array.shape)):
        return [array[np.newaxis]]
    remedy = "reshape or transpose them to match"
    if array.ndim and len(array):
        batch = dims[0] if dims else 1
        if isinstance(batch, int) and batch and fits((batch, *array.shape[1:])):
            if len(array) % batch == 0:
                return np.split(array, len(array) // batch)
            remedy = f"give a multiple of {batch} samples"
        elif fits(array.shape[1:]) and (isinstance(batch, int) or array.shape[1] == 1):
            return [array[i, ...] for i in range(len(array))]  # whole feeds, stacked
    raise InvalidValue(
        f"the samples for {spec.name!r} have shape {bracketed(array.shape)}, but the model takes "
        f"{spec.shape_text}; {remedy}"
    )


def _converted(value: Any, name: str, dtype: np.dtype[Any]) -> np.ndarray:
    subject = f"the samples for {name!r}"
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidValue(
            f"{subject} are not an array ({error}); give a NumPy array, with rows of one length"
        ) from error
    if dtype.kind == "O":
        return _strings(array, subject)
    if array.dtype.kind == "V" and array.dtype.name == f"void{8 * dtype.itemsize}":
        array = array.view(dtype)  # an .npz file keeps only the bytes of ml_dtypes' types
    if not np.can_cast(array.dtype, np.complex128 if dtype.kind == "c" else np.longdouble):
        raise InvalidValue(f"{subject} are {array.dtype}, but the model takes {dtype}; {_CONVERT}")
    with np.errstate(all="ignore"):
        if is_float(array.dtype) and (nan := np.isnan(array)).any():
            raise InvalidValue(f"{subject} hold NaN at {_first(nan)}; remove or replace it")
        if array.dtype == dtype:
            return array
        result = array.astype(dtype)
        lost = np.isfinite(array) & ~np.isfinite(result) if is_float(dtype) else result != array
    if lost.any():
        raise InvalidValue(
            f"{subject} hold {array[lost][0]} at {_first(lost)}, which does not fit the model's "
            f"{dtype}; {_CONVERT}"
        )
    return result


def _strings(array: np.ndarray, subject: str) -> np.ndarray:
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise InvalidValue(f"{subject} are not UTF-8 text; decode them first") from error
    if not all(isinstance(item, str) for item in items):
        raise InvalidValue(f"{subject} are {array.dtype}, but the model takes strings; {_CONVERT}")
    return np.array([str(item) for item in items], object).reshape(array.shape)


def _first(where: np.ndarray) -> str:
    return bracketed(np.unravel_index(where.argmax(), where.shape))
