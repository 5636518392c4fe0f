import json
import math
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
from jitcore.formats import FORMATS, layout_of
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
        arrays = [tensor.data, tensor.scale, tensor.zero_point, tensor.tensor_scale]
        return tensor.format, tensor.shape, tensor.axis, tensor.block_size, *map(contents, arrays)
    return tensor is not None and (tensor.dtype, tensor.shape, tensor.tobytes())


def assert_round_trip(path, tensors):
    save(path, tensors)
    loaded = load(path)
    assert list(loaded) == list(tensors)
    assert list(map(contents, loaded.values())) == list(map(contents, tensors.values()))


def arbitrary(format, shape=(3, 35), axis=None, block_size=None, affine=False):
    """A tensor of random bits, made without a kernel."""
    row, rng = FORMATS[format], np.random.default_rng(0)
    if row.block_size:
        axis, block_size = axis or 0, row.block_size
    scale = 2.0 ** rng.integers(-3, 4, layout_of(shape, axis, block_size).scale_shape)
    data = rng.integers(0, 256, row.packed_bytes(math.prod(shape)), np.uint8)
    zero_point = 1 if affine and row.codec == "integer" else None
    overall = 0.1 if row.has_tensor_scale else None
    return QuantizedTensor(data, scale, zero_point, format, shape, axis, block_size, overall)


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_tensors_come_back_exactly(format, tmp_path):
    tensors = {
        f"{layout} {affine}": arbitrary(format, (3, 35), *layout, affine)
        for layout in [(None, None), (0, None), (1, 2)]
        for affine in (False, True)
    }
    tensors["empty"] = arbitrary(format, (0, 2))
    tensors["single"] = arbitrary(format, (1,) if FORMATS[format].block_size else ())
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
    assert_refused(tmp_path / "t", quantized(), change, message)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("nf4", lambda index, w, arrays: w.update(format="nvfp4"), "tensor_scale"),
        ("nf4", lambda index, w, arrays: w.update(block_size=None), "block_size None does not fit"),
        ("nf4", lambda index, w, arrays: w.update(tensor_scale="w.scale"), "used twice"),
        ("mxfp4", lambda index, w, arrays: w.update(format="mxfp8"), "pack into"),
        ("mxfp4", lambda index, w, arrays: w.update(format="int4"), "no scale of type float8_e8m0"),
        ("mxfp4", lambda index, w, arrays: w.update(block_size=64), "blocks of 32"),
        ("mxfp4", lambda index, w, arrays: arrays["w.scale"].fill(255), "scale is nan"),
        ("int8", lambda index, w, arrays: arrays.update({"w.scale": np.ones((), int)}), "int64"),
        ("int16", lambda index, w, arrays: w.update(format="int8"), "pack into"),
        ("int8", lambda index, w, arrays: w.update(axis=1), "axis 1 does not fit"),
    ],
)
def test_parts_that_do_not_fit_the_format_are_refused(format, change, message, tmp_path):
    assert_refused(tmp_path / "t", arbitrary(format), change, message)


def test_a_damaged_tensor_scale_is_refused(tmp_path):
    path, q = tmp_path / "t", arbitrary("nvfp4")
    save(path, {"w": q})
    path.write_bytes(path.read_bytes().replace(q.tensor_scale.tobytes(), b"\xff" * 4))
    with pytest.raises(InvalidModel, match="tensor_scale is nan"):
        load(path)


def assert_refused(path, tensor, change, message):
    save(path, {"w": tensor})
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
