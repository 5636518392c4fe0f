import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

from jitcore.runtime import NotEnoughMemory, RunError, Runtime

CPU = Runtime()


def model(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1]>'
    return onnx.parser.parse_model(f"{header} g {text}").SerializeToString()


NEG = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def test_runs_bytes_and_files_and_names_the_outputs(tmp_path):
    path = tmp_path / "modèle 1.ort"
    path.write_bytes(model(NEG))
    for source in (model(NEG), path):
        result = Runtime(threads=1).session(source).run({"x": np.float32([1, -2])})
        assert {name: y.tolist() for name, y in result.items()} == {"y": [-1, 2]}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("external", [False, True])
def test_a_path_need_not_be_utf8(external, tmp_path):
    proto = onnx.load_from_string(model("(float[N] x) => (float[N] y) { y = Add(x, w) }"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(512, np.float32), "w"))
    (tmp_path / "a").mkdir()
    onnx.save(proto, tmp_path / "a" / "m", save_as_external_data=external, location="w")
    folder = (tmp_path / "a").rename(tmp_path / "mod\udce8les")
    path = (folder / "m").rename(folder / "mod\udce8le.onnx")
    assert CPU.session(path).run({"x": np.float32([1])})["y"].tolist() == [2] * 512


def test_takes_any_byte_order_strides_and_numpy_scalars():
    assert CPU.session(model(NEG)).run({"x": np.arange(4, dtype=">f4")[::-2]})["y"].tolist() == [
        -3,
        -1,
    ]
    assert CPU.session(model(NEG.replace("[N]", ""))).run({"x": np.float32(2)})["y"] == -2


@pytest.mark.parametrize("shape", [(), (0,), (3,), (3, 5)])
@pytest.mark.parametrize(
    ("name", "code", "dtype"),
    [
        ("bfloat16", 16, ml_dtypes.bfloat16),
        ("float8e4m3fn", 17, ml_dtypes.float8_e4m3fn),
        ("int4", 22, ml_dtypes.int4),
    ],
)
def test_ml_dtypes_go_in_and_come_out(name, code, dtype, shape):
    dims = str(list(shape)) if shape else ""
    session = CPU.session(
        model(f"""({name}{dims} x, float{dims} z) => ({name}{dims} narrow, float{dims} wide) {{
            wide = Cast<to = 1>(x)
            narrow = Cast<to = {code}>(z)
        }}""")
    )
    values = np.arange(-7, np.prod(shape) - 7, dtype=np.float32).reshape(shape)
    result = session.run({"x": values.astype(dtype), "z": values})
    assert list(result) == ["narrow", "wide"]
    assert result["narrow"].dtype == dtype
    np.testing.assert_array_equal(result["narrow"].astype(np.float32), values, strict=True)
    np.testing.assert_array_equal(result["wide"], values, strict=True)


def test_weights_can_be_replaced():
    source = model("(float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    session = CPU.session(source, weights={"w": np.float32([5, 0, 6])[::2]})
    assert session.run({"x": np.float32([1, 1])})["y"].tolist() == [6, 7]


RESHAPE = "(float[N] x) => (float[2] y) <int64[1] s = {2}> { y = Reshape(x, s) }"


@pytest.mark.parametrize(
    ("source", "feed", "cause"),
    [
        (b"not a model", {}, "protobuf"),
        (model(NEG.replace("Neg", "custom.Magic")), {}, "Magic"),
        (model(NEG, opset=999), {}, "999"),
        (model(NEG), {}, "missing"),
        (model(NEG), {"x": np.int64([1])}, "int64"),
        (model(RESHAPE), {"x": np.float32([1, 2, 3])}, "cannot be reshaped"),
    ],
    ids=["bytes", "operator", "opset", "missing", "dtype", "kernel"],
)
def test_a_failure_is_one_quiet_line(source, feed, cause, capfd):
    with pytest.raises(RunError, match=cause) as caught:
        CPU.session(source).run(feed)
    for noise in ("\n", "ONNXRuntimeError", "onnxruntime::", ".cc:", ".h:"):
        assert noise not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("in_process", [False, True])
def test_running_out_of_memory_has_its_own_class(in_process):
    huge = model("(int64[1] s) => (float[N] y) { y = ConstantOfShape(s) }")
    with CPU.session(huge, in_process=in_process) as session, pytest.raises(NotEnoughMemory):
        session.run({"s": np.int64([2**58])})


@pytest.mark.parametrize("in_process", [False, True])
def test_a_missing_provider_is_an_error_and_no_fallback(in_process):
    with pytest.raises(
        RunError, match=r"no AbacusExecutionProvider; it has .*CPUExecutionProvider"
    ):
        Runtime("AbacusExecutionProvider").session(model(NEG), in_process=in_process)


@pytest.mark.parametrize("provider", CPU.available_providers)
def test_the_provider_and_the_threads_reach_onnxruntime(provider, monkeypatch):
    import onnxruntime

    made = []

    class Watched(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            made.append((self.get_providers()[0], self.get_session_options().intra_op_num_threads))

    monkeypatch.setattr(onnxruntime, "InferenceSession", Watched)
    try:
        Runtime(provider, threads=3).session(model(NEG), in_process=True).close()
    except RunError:
        assert provider != CPU.provider  # its device is missing
    else:
        assert made == [(provider, 3)]


def test_max_opset_is_the_last_that_loads():
    CPU.session(model(NEG, CPU.max_opset))
    with pytest.raises(RunError):
        CPU.session(model(NEG, CPU.max_opset + 1))
    assert "CPUExecutionProvider" in CPU.available_providers


def test_without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert (CPU.version, CPU.max_opset, CPU.available_providers) == (None, None, [])
    with pytest.raises(RunError, match="not installed"):
        CPU.session(model(NEG))


def test_onnxruntime_is_imported_on_first_use():
    code = "import sys, jitcore.runtime; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
