"""A model that is already optimized or quantized comes out as it went in."""

import numpy as np
import onnx
import pytest

import jitcore
from jitcore import Config
from jitcore.config import PRESETS
from jitcore.formats import ALL_FORMATS
from tests.graphs import ops
from tests.ordinary.models import classifier, language_model
from tests.traps.kit import build, i64, rand


def optimize_twice(model, config, data=None):
    first = jitcore.optimize(model, config=config, data=data, verify=False)
    second = jitcore.optimize(first.model, config=config, data=data, verify=False)
    assert [item.rules for item in second.report.passes if item.rules] == []
    assert second.report.precision_preserved
    assert second.model.SerializeToString() == first.model.SerializeToString()
    return first


@pytest.mark.parametrize("make", [classifier, language_model])
@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset(make, preset):
    report = optimize_twice(make()[0], Config.preset(preset)).report
    assert report.precision_preserved == (preset not in ("mobile", "edge"))


@pytest.mark.parametrize(
    "weights",
    [
        name
        if name in ("float16", "int8", "uint8", "int4", "nf4")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in ALL_FORMATS
    ],
)
@pytest.mark.parametrize("make", [classifier, language_model])
def test_weights_so_small_that_their_decoders_could_be_folded(make, weights):
    report = optimize_twice(make(4)[0], Config(weights=weights, min_elements=0)).report
    assert not report.precision_preserved


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_integer_layers(activations):
    model, data = classifier()
    assert "MatMulInteger" in ops(
        optimize_twice(model, Config(activations=activations), data).model
    )


@pytest.mark.parametrize("settings", [{"weights": "int4"}, {"max_error": 0.9}])
def test_what_the_opset_of_an_encoding_allows_is_fused_at_once(settings):
    model, data = language_model()
    assert "Gelu" in ops(optimize_twice(model, Config(**settings), data).model)
    unfused = Config(**settings, skip=["operator_fusion"])
    assert "Erf" in ops(optimize_twice(model, unfused, data).model)


def test_a_shape_chain_that_a_newer_opset_shortens():
    text = """(float[N,64] x) => (float[N,64] y, int64[1] n) {
        y = MatMul(x, w) s = Shape(x) n = Gather(s, first) }"""
    model = build(text, 13, w=rand(64, 64), first=i64([0]))
    assert "Gather" not in ops(optimize_twice(model, Config(weights="int4")).model)


def test_a_decoder_that_moves_only_axes_of_one():
    text = "(float[N,512,S] x) => (float[N,512,T] y) { y = ConvTranspose<group=512>(x, w) }"
    result = optimize_twice(build(text, w=rand(512, 1, 3)), Config(weights="int8"))
    assert not result.report.precision_preserved
    assert "Transpose" not in ops(result.model)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_narrow_constants_that_are_no_weights_still_fold(dtype):
    text = "(float[N,4] x) => (float[N,4] y) { c = Cast<to=1>(k) y = Add(x, c) }"
    assert ops(jitcore.optimize(build(text, k=np.arange(4, dtype=dtype))).model) == ["Add"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [classifier, language_model])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_models_from_onnxruntimes_quantizers(make, form, tmp_path):
    from onnxruntime import quantization

    model, data = make()
    source, target, batches = tmp_path / "float.onnx", tmp_path / "quantized.onnx", iter([data])
    onnx.save(model, source)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(source, target, Reader(), quantization.QuantFormat[form])
    config = Config.preset("mobile")
    assert optimize_twice(onnx.load(target), config).report.precision_preserved
    assert jitcore.optimize(target, config=config).report.verification.verified
