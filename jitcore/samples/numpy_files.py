"""Samples in .npz and .npy files, and in folders of them."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from jitcore.errors import InvalidValue
from jitcore.io import sniff
from jitcore.samples.folders import is_folder, visible_entries
from jitcore.samples.inputs import Feed, Input, require_inputs, required_names

_HOW_TO_SAVE = "save samples with numpy.savez(path, input_name=array, ...)"
_READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_NOT_IN_FILE_NAMES = re.compile(r'[<>:"/\\|?*]')


def read_numpy(path: Path, inputs: list[Input]) -> dict[str, Feed]:
    """Raises InvalidValue for a path that holds anything else."""
    if not is_folder(path):
        return {str(path): _read_file(path, inputs)}
    entries = visible_entries(path)
    files = [e for e in entries if e.suffix.lower() in (".npz", ".npy") and not e.is_dir()]
    if not files:
        raise InvalidValue(
            f"the folder {path} holds no .npz or .npy file, no input_N.pb and no test_data_set_N "
            f"folder; {_HOW_TO_SAVE}"
        )
    return _read_folder(path, files, inputs)


def _read_folder(folder: Path, files: list[Path], inputs: list[Input]) -> dict[str, Feed]:
    """Each file holds whole samples, except for .npy files that are named after the inputs."""
    arrays = {file.stem: file for file in files if file.suffix.lower() == ".npy"}
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    named = {
        spec.name: file
        for spec in inputs
        if (file := arrays.get(spec.name) or arrays.get(_NOT_IN_FILE_NAMES.sub("_", spec.name)))
    }
    required = required_names(inputs)
    if len(required) == 1 and list(named) in ([], required):
        # Beside x.npy, x_1.npy holds more samples and labels.npy does not.
        stem = re.escape(named[required[0]].stem) + r"[\W_\d]*" if named else ".*"
        files = [file for file in files if file in archives or re.fullmatch(stem, file.stem)]
        return {str(file): _read_file(file, inputs) for file in files}
    feeds = {str(file): _read_file(file, inputs) for file in archives}
    if named or not archives:
        if missing := [name for name in required if name not in named]:
            expected = ", ".join(f"{_NOT_IN_FILE_NAMES.sub('_', name)}.npy" for name in missing)
            raise InvalidValue(
                f"the folder {folder} has no {expected}; give one .npy file for each input, or "
                f"{_HOW_TO_SAVE}"
            )
        feeds[str(folder)] = {name: _read_array(file) for name, file in named.items()}
    return feeds


def _read_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except _READ_ERRORS as error:
        raise _unreadable(str(path), error) from error


def _read_file(path: Path, inputs: list[Input]) -> Feed:
    try:
        with path.open("rb") as file:
            head = file.read(sniff.HEAD_BYTES)
    except OSError as error:
        raise InvalidValue(
            f"cannot read the samples {path}: {error.strerror}; give an .npz or .npy file, or a "
            "folder of them"
        ) from error
    required = required_names(inputs)
    if head.startswith(b"\x93NUMPY"):
        if len(required) != 1:
            raise InvalidValue(
                f"{path} holds one array, but the model's inputs are {required}; {_HOW_TO_SAVE}"
            )
        return {required[0]: _read_array(path)}
    if sniff.is_pickle(head):
        raise InvalidValue(f"{path} holds pickled objects, which are never loaded; {_HOW_TO_SAVE}")
    if cause := sniff.failed_download(head):
        raise InvalidValue(f"{path} is {cause}")
    if not head.startswith(b"PK"):
        raise InvalidValue(f"{path} is not an .npz or .npy file; {_HOW_TO_SAVE}")
    place = str(path)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if archive.files == ["arr_0"] and len(required) == 1:  # from numpy.savez(path, array)
                return {required[0]: archive["arr_0"]}
            require_inputs(inputs, archive.files, f"{path} has")
            feed = {}
            for name in (spec.name for spec in inputs if spec.name in archive.files):
                place = f"{name!r} in {path}"
                feed[name] = archive[name]
            return feed
    except InvalidValue:
        raise
    except _READ_ERRORS as error:
        raise _unreadable(place, error) from error


def _unreadable(place: str, error: Exception) -> InvalidValue:
    if "allow_pickle" in str(error):
        return InvalidValue(
            f"{place} holds pickled objects, which are never loaded; save it as one array of "
            "numbers or of str, with rows padded to one length"
        )
    return InvalidValue(f"{place} is damaged or cut off ({error}); {_HOW_TO_SAVE}")
