"""A bare file gives what its tensors give as a mapping, however it is cut into pieces."""

import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jitcore
from jitcore.cpu import get_num_threads
from jitcore.formats import ALL_FORMATS
from tests.checkpoints.builders import compress, rand

QUICK = ("int8", "int4", "float16")


def awkward_tensors():
    """The three large ones take three pieces each, the last of them short."""
    late_nan, late_values = rand(40, 64), np.zeros((40, 64), np.float32)
    late_nan[-1, -1], late_values[-1] = np.nan, 1
    return {
        "odd": rand(1237, 901),
        "odd.scale": rand(3),
        "conv": rand(5209, 35, 2, 3),
        "vector": rand(1500),
        "scalar": np.array(2, np.float32),
        "steps": np.arange(600_000).reshape(2, -1),
        "empty": rand(0, 4),
        "zeros": np.zeros((40, 64), np.float32),
        "late_nan": late_nan,
        "late_values": late_values,
        "nibbles": np.ones(5, ml_dtypes.int4),
    }


def check_like_a_mapping(tensors, folder, **settings):
    jitcore.save(folder / "in.safetensors", tensors)
    streamed = compress(folder / "in.safetensors", folder / "a.safetensors", **settings)
    whole = compress(tensors, folder / "b.safetensors", **settings)
    assert streamed.model.read_bytes() == (folder / "b.safetensors").read_bytes()
    for ours, theirs in zip(streamed.report.tensors, whole.report.tensors, strict=True):
        assert ours == dataclasses.replace(theirs, error=pytest.approx(theirs.error))
    return streamed.report


@pytest.mark.parametrize(
    "format",
    [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in ALL_FORMATS],
)
def test_every_format(format, tmp_path):
    tensors = awkward_tensors()
    del tensors["conv"]  # blocks across its inner axes would double the kernels to compile
    report = check_like_a_mapping(tensors, tmp_path, weights=format)
    assert report.operations_modified == 2
    assert report.bytes_after == (tmp_path / "a.safetensors").stat().st_size
    assert "the model was not run" in str(report)


@pytest.mark.parametrize(
    "settings",
    [
        {"granularity": "tensor", "exclude": ["co*"]},
        {"min_rank": 0, "min_elements": 0, "overrides": {"odd": "float"}},
        pytest.param({"weights": "int4", "min_rank": 0}, marks=pytest.mark.slow),
    ],
)
def test_settings(settings, tmp_path):
    check_like_a_mapping(awkward_tensors(), tmp_path, **settings)


@pytest.mark.slow
def test_other_types_and_their_extremes(tmp_path):
    tensors = {
        "half": rand(300, 2001, dtype=np.float16),
        "brain": rand(40, 64, dtype=ml_dtypes.bfloat16),
        "largest": np.full((40, 64), 65504, np.float16),
        "huge": rand(40, 64, dtype=np.float64) * 1e100,
        "tiny": rand(40, 64, dtype=np.float64) * 1e-100,
    }
    check_like_a_mapping(tensors, tmp_path)


@pytest.fixture
def two_threads():
    threads = get_num_threads()
    jitcore.set_num_threads(min(threads, 2))
    yield
    jitcore.set_num_threads(threads)


def test_no_whole_tensor_is_in_memory_and_the_output_may_be_the_input(tmp_path, two_threads):
    path, weight = tmp_path / "weights", rand(4096, 2048)
    safetensors.numpy.save_file({"w": weight}, path)
    expected = jitcore.quantize(weight, axis=0)
    compress(path, tmp_path / "warm")
    tracemalloc.start()
    try:
        compress(path, path)
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(jitcore.load(path)["w"].data, expected.data)
    with pytest.raises(jitcore.UnsupportedOperation, match="already quantized"):
        compress(path, path)
