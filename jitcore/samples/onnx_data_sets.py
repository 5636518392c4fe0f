"""Samples in the layout of ONNX's tests and model zoo: test_data_set_N/input_N.pb."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from jitcore.errors import InvalidValue
from jitcore.samples.folders import is_folder, visible_entries
from jitcore.samples.inputs import Feed, Input, require_inputs
from jitcore.support.text import counted

_DATA_SET = re.compile(r"test_data_set_\d+")
_INPUT_FILE = re.compile(r"input_(\d+)\.pb")


def read_data_sets(path: Path, inputs: list[Input]) -> dict[str, Feed]:
    """Read one data set, or a folder of them. Any other path gives nothing."""
    entries = visible_entries(path) if is_folder(path) else []
    if any(_INPUT_FILE.fullmatch(entry.name) for entry in entries):
        folders = [path]
    else:
        folders = [entry for entry in entries if _DATA_SET.fullmatch(entry.name) and entry.is_dir()]
    return {str(folder): _read_data_set(folder, inputs) for folder in folders}


def _read_data_set(folder: Path, inputs: list[Input]) -> Feed:
    """A tensor that bears an input's name is that input's; any other goes by its file's number."""
    by_name = {spec.name: spec for spec in inputs}
    positions = [spec for spec in inputs if spec.default is None]
    feed: Feed = {}
    for file in visible_entries(folder):
        if not (match := _INPUT_FILE.fullmatch(file.name)):
            continue
        try:
            data = file.read_bytes()
            spec = by_name.get(_stored_name(data))
            if spec is None and int(match[1]) < len(positions):
                spec = positions[int(match[1])]
            value = None if spec is None else _parse(data, spec)
        except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
            raise InvalidValue(
                f"cannot read {file} as an ONNX tensor ({error}); write it with "
                "onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)"
            ) from error
        if spec is None:
            raise InvalidValue(
                f"{file} is for none of the model's {counted(len(positions), 'input')}, by name "
                "or by number; check that the data set belongs to this model"
            )
        if spec.name in feed:
            raise InvalidValue(
                f"{file} is the second file for the input {spec.name!r}; name each tensor after "
                "its input"
            )
        feed[spec.name] = value
    require_inputs(inputs, feed, f"{folder} has")
    return feed


def _stored_name(data: bytes) -> str:
    try:
        return str(onnx.TensorProto.FromString(data).name)
    except DecodeError:  # a sequence or an optional, or damage that parsing will report
        return ""


def _parse(data: bytes, spec: Input) -> Any:
    if spec.optional and not _stored_name(data):
        optional = onnx.OptionalProto.FromString(data)
        if optional.HasField("sequence_value"):
            return [_array(tensor) for tensor in optional.sequence_value.tensor_values]
        return _array(optional.tensor_value) if optional.HasField("tensor_value") else None
    if spec.sequence:
        return [_array(tensor) for tensor in onnx.SequenceProto.FromString(data).tensor_values]
    return _array(onnx.TensorProto.FromString(data))


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data lies in another file")
    return numpy_helper.to_array(tensor)
