"""Converting the user's arrays to the element types and shapes of a model's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitcore.errors import InvalidValue
from jitcore.samples.inputs import Feed, Input, is_float, require_inputs, required_names
from jitcore.support.text import bracketed

_CONVERT = "convert them as the model's preprocessing does"


def fitted(given: Mapping[str, Mapping[str, Any]], inputs: list[Input]) -> list[Feed]:
    """Check and convert feeds. The keys of `given` say where each came from, for errors."""
    feeds = []
    for place, item in given.items():
        require_inputs(inputs, item, f"{place} has" if len(given) > 1 else "the samples have")
        try:
            feeds += _feeds(item, [spec for spec in inputs if item.get(spec.name) is not None])
        except InvalidValue as error:
            if len(given) == 1:
                raise
            raise InvalidValue(f"in {place}, {error}") from error
        if unset := [name for name in required_names(inputs) if item[name] is None]:
            raise InvalidValue(f"the sample for {unset[0]!r} is None; give an array")
    values = [value for feed in feeds for value in feed.values()]
    if values and all(isinstance(value, np.ndarray) and not value.size for value in values):
        raise InvalidValue("the samples are empty; give at least one")
    return feeds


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
    """Return one input's value for each feed."""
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
    taken = bracketed("?" if dim is None else dim for dim in dims)
    raise InvalidValue(
        f"the samples for {spec.name!r} have shape {bracketed(array.shape)}, but the model takes "
        f"{taken}; {remedy}"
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
