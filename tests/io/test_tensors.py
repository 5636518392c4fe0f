import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jitcore import QuantizedTensor, load, save
from jitcore.errors import InvalidModel, InvalidType
from jitcore.formats import FORMATS
from tests.io.builders import linear


def quantized(format="uint4", scale_shape=(3, 3), axis=1, block_size=2, affine=True):
    codes = np.arange(15).reshape(3, 5) % 7
    scale = np.linspace(0.5, 2, int(np.prod(scale_shape)), dtype=np.float32).reshape(scale_shape)
    zero_point = np.full(scale_shape, 3) if affine else None
    return QuantizedTensor.from_codes(
        codes, scale, zero_point=zero_point, axis=axis, block_size=block_size, format=format
    )


def contents(tensor):
    if isinstance(tensor, QuantizedTensor):
        arrays = [tensor.data, tensor.scale, tensor.zero_point]
        return tensor.format, tensor.shape, tensor.axis, tensor.block_size, *map(contents, arrays)
    return tensor is not None and (tensor.dtype, tensor.shape, tensor.tobytes())


def assert_round_trip(path, tensors):
    save(path, tensors)
    loaded = load(path)
    assert list(loaded) == list(tensors)
    assert list(map(contents, loaded.values())) == list(map(contents, tensors.values()))


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_tensors_come_back_exactly(format, tmp_path):
    layouts = [((), None, None), ((3,), 0, None), ((3, 3), 1, 2)]
    tensors = {
        f"{layout} {affine}": quantized(format, *layout, affine)
        for layout in layouts
        for affine in (False, True)
    }
    tensors["empty"] = QuantizedTensor.from_codes(np.zeros((0, 2), int), 1.0, format=format)
    tensors["scalar"] = QuantizedTensor.from_codes(np.array(3), 1.0, format=format)
    assert_round_trip(tmp_path / "new" / "t.safetensors", tensors)


@pytest.mark.parametrize(
    "dtype",
    [
        *"?bBhHiIqQefdFD",
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2fnuz,
        ml_dtypes.int4,
    ],
)
def test_arrays_come_back_exactly_in_any_strides(dtype, tmp_path):
    array = (np.arange(24, dtype=np.float32) % 7).astype(dtype).reshape(4, 6)
    views = [array, array.T, array[::-1, ::2], array[:0], array[1, 1, ...], array[:1, 0]]
    views.append(np.broadcast_to(array[0], (2, 6)))
    assert_round_trip(tmp_path / "t", {str(i): view for i, view in enumerate(views)})


def test_big_endian_arrays_keep_their_values(tmp_path):
    save(tmp_path / "t", {"a": np.arange(3, dtype=">f4")})
    assert contents(load(tmp_path / "t")["a"]) == contents(np.arange(3, dtype=np.float32))


TRICKY_NAMES = [
    "w",
    "w.scale",
    "w.scale_",
    "w.data",
    "__metadata__",
    "",
    "\ud800",
    "\\ud800",
    '"\n',
]


@settings(max_examples=30)
@example({name: name == "w" for name in TRICKY_NAMES})
@given(
    st.dictionaries(
        st.sampled_from(TRICKY_NAMES) | st.text(list("w._é\0\\")), st.booleans(), max_size=6
    )
)
def test_any_names_work(tmp_path_factory, kinds):
    tensors = {
        name: quantized() if is_quantized else np.array([i])
        for i, (name, is_quantized) in enumerate(kinds.items())
    }
    assert_round_trip(tmp_path_factory.getbasetemp() / "names.safetensors", tensors)


def test_files_are_exchanged_with_the_safetensors_library(tmp_path):
    path, bias, q = tmp_path / "t", np.arange(3.0), quantized()
    save(path, {"w": q, "w.scale": bias})
    theirs = safetensors.numpy.load_file(path)
    assert contents(theirs["w.scale"]) == contents(bias)
    assert contents(theirs["w.scale_"]) == contents(q.scale)
    half = bias.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"b": half}, path, {"format": "pt"})
    ours = load(path)
    save(path, {})
    assert contents(ours["b"]) == contents(half)
    assert ours["b"].flags.writeable


@pytest.mark.parametrize(
    "tensors",
    [quantized(), {1: np.ones(1)}, {"a": np.array(["text"])}, {"a": None}, {"a": np.array([{}])}],
)
def test_what_cannot_be_stored_is_refused_before_writing(tensors, tmp_path):
    with pytest.raises(InvalidType):
        save(tmp_path / "t", tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index, w, arrays: index.update(version=2), "version 2 .* Upgrade jitcore"),
        (lambda index, w, arrays: index.update(version="1"), "valid 'version'"),
        (lambda index, w, arrays: index.update(tensors=[None]), "valid 'name'"),
        (lambda index, w, arrays: index["tensors"].append(w), "'w' twice"),
        (lambda index, w, arrays: index["dtypes"].update({"w.scale": "object"}), "cannot be read"),
        (lambda index, w, arrays: w.update(shape=[3, 6]), "damaged: in tensor 'w'"),
        (lambda index, w, arrays: w.update(format="int3"), "int3"),
        (lambda index, w, arrays: w.update(axis=7), "axis"),
        (lambda index, w, arrays: w.update(block_size="2"), "block_size"),
        (lambda index, w, arrays: w.pop("axis"), "has no 'axis'"),
        (lambda index, w, arrays: w.pop("zero_point"), "does not account for 'w.zero_point'"),
        (lambda index, w, arrays: arrays.pop("w.scale"), "'w.scale' is missing"),
        (lambda index, w, arrays: arrays["w.scale"].fill(np.nan), "scale"),
    ],
)
def test_an_inconsistent_or_newer_file_is_refused(change, message, tmp_path):
    path = tmp_path / "t"
    save(path, {"w": quantized()})
    arrays = safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        index = json.loads(file.metadata()["jitcore"])
    change(index, index["tensors"][0], arrays)
    safetensors.numpy.save_file(arrays, path, {"jitcore": json.dumps(index)})
    with pytest.raises(InvalidModel, match=message):
        load(path)


def test_a_file_that_is_cut_off_or_something_else_is_refused(tmp_path):
    path = tmp_path / "t"
    with pytest.raises(InvalidModel, match="does not exist"):
        load(path)
    save(path, {"w": quantized()})
    whole = path.read_bytes()
    for data, message in [
        (b"", "is empty"),
        (whole[:40], "cut off"),
        (whole[:-1], "cut off"),
        (whole + b"\0", "damaged"),
        (whole.replace(b'"{', b'"['), "not JSON"),
        (pickle.dumps({}), "pickle.*safetensors.torch.save_file"),
        (linear().SerializeToString(), "not a safetensors file"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InvalidModel, match=message):
            load(path)


def test_onnx_is_not_imported():
    code = "import sys, jitcore.io.tensors; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
