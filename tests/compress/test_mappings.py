import ml_dtypes
import numpy as np
import pytest

import jitcore
from tests.graphs import relative_error
from tests.traps.kit import rand

EVERY_TENSOR = jitcore.Config(weights="int8", granularity="tensor", min_elements=0, min_rank=0)


def test_three_tensors_save_exactly_3n_minus_12_bytes(tmp_path):
    tensors = {"a": rand(10, 10), "b": rand(7), "c": np.float32(2.5)}
    result = jitcore.optimize(tensors, tmp_path / "out.safetensors", config=EVERY_TENSOR)
    report = result.report
    assert report.size_reduction_bytes == 3 * 108 - 12 == report.passes[-1].size_reduction_bytes
    assert (report.operations_modified, report.precision_preserved) == (3, False)
    assert report.applied_passes == ["weight_compression"]
    assert report.passes[0].reason == "a mapping has no graph"
    saved = jitcore.load(tmp_path / "out.safetensors")
    for record in report.tensors:
        recovered = result.model[record.name]
        np.testing.assert_array_equal(jitcore.dequantize(saved[record.name]), recovered)
        assert record.error == pytest.approx(relative_error(tensors[record.name], recovered))


def test_unfit_tensors_stay_and_the_callers_arrays_are_never_touched():
    tensors = {
        "integers": np.arange(6),
        "empty": rand(0, 3),
        "zeros": np.zeros(4, np.float32),
        "nan": np.float32([1, np.nan]),
        "huge": np.float64([1e300, 1]),
    }
    result = jitcore.optimize(tensors, config=EVERY_TENSOR)
    assert result.report.precision_preserved
    assert result.report.size_reduction_bytes == 0
    for record in result.report.tensors:
        assert record.reason
        np.testing.assert_array_equal(result.model[record.name], tensors[record.name])
        assert not np.shares_memory(result.model[record.name], tensors[record.name])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("weights", "nbytes"), [("int8", 2048 + 32 * 4), ("int4", 1024 + 64 * 4)])
def test_defaults_and_types(dtype, weights, nbytes):
    tensors = {"w": rand(32, 64, dtype=dtype), "bias": rand(2048, dtype=dtype)}
    result = jitcore.optimize(tensors, config=jitcore.Config(weights=weights))
    assert result.model["w"].dtype == dtype
    assert result.report.bytes_after == nbytes + tensors["bias"].nbytes


def test_direct_application():
    tensors, folding = {"w": rand(4)}, jitcore.get_pass("constant_folding")
    with pytest.raises(jitcore.UnsupportedOperation, match="no graph"):
        folding.apply(tensors, jitcore.Config())
    assert not folding.apply(tensors, jitcore.Config(constant_folding=False)).report.applied_passes
    with pytest.raises(jitcore.UnsupportedOperation, match="empty"):
        jitcore.get_pass("weight_compression").apply({}, EVERY_TENSOR)


def test_a_tensor_that_would_grow_or_vanish_is_left_alone():
    tensors = {"depthwise": rand(256, 1, 3, 3), "tiny": rand(40, 40, dtype=np.float64) * 1e-200}
    result = jitcore.optimize(tensors, config=jitcore.Config(weights="int4"))
    assert [tensor.reason for tensor in result.report.tensors] == [
        "its codes and scales would be no smaller",
        "holds values beyond float32",
    ]
    for name, values in tensors.items():
        np.testing.assert_array_equal(result.model[name], values)


@pytest.mark.parametrize(
    "override", [{"activations": "dynamic"}, {"activations": "static"}, {"scales": "float16"}]
)
def test_overrides_that_need_a_graph_are_refused(override, tmp_path):
    config, output = jitcore.Config(overrides={"w": override}), tmp_path / "w.safetensors"
    with pytest.raises(jitcore.UnsupportedOperation, match=next(iter(override))):
        jitcore.optimize({"w": rand(32, 64)}, output, config=config)
    assert not output.exists()


def test_an_override_is_reported_as_it_was_saved(tmp_path):
    override = {"weights": "int4", "block_size": 16, "scales": "float32"}
    config, output = jitcore.Config(overrides={"w": override}), tmp_path / "w.safetensors"
    (record,) = jitcore.optimize({"w": rand(32, 64)}, output, config=config).report.tensors
    saved = jitcore.load(output)["w"]
    assert (record.format, record.block_size) == (saved.format, saved.block_size) == ("int4", 16)
    assert (record.bytes_after, saved.scale.dtype) == (saved.nbytes, np.float32)
