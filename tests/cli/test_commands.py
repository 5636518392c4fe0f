import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from jitcore.cli.app import app
from jitcore.passes import registry
from tests.optimizer.test_pipeline import ReluToAbs, network
from tests.traps.kit import build, rand


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")


def jitcore(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_optimize_with_data_and_a_report():
    np.savez("samples.npz", x=rand(3, 8, 6, 6))
    result = jitcore(
        "optimize in.onnx -o o.onnx --preset mobile --data samples.npz --report r.json"
    )
    report = json.loads(Path("r.json").read_text())
    assert result.exit_code == 0
    assert "1 given sample that calibration did not see" in result.stdout
    assert report["bytes_after"] == Path("o.onnx").stat().st_size < report["bytes_before"] / 2
    assert (
        jitcore("optimize in.onnx -o again.onnx --config r.json --data samples.npz").exit_code == 0
    )
    assert Path("again.onnx").read_bytes() == Path("o.onnx").read_bytes()


def test_the_output_may_be_the_input():
    assert jitcore("optimize in.onnx -o in.onnx --input-shape x=1x8x6x6").exit_code == 0
    assert onnx.load("in.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.onnx -o o.onnx", "missing.onnx"),
        ("notes.txt -o o.onnx", "notes.txt"),
        ("in.onnx -o o.onnx --preset phone", "Unknown preset"),
        ("in.onnx -o o.onnx --weights int8 -O 0", "asks for compression"),
        ("in.onnx -o o.onnx --input-shape 1,2", "NAME=1,3,224,224"),
        ("in.onnx -o o.onnx --data notes.txt", "notes.txt"),
        ("in.onnx -o o.onnx --report in.onnx", ".json"),
        ("in.onnx -o notes.txt --data notes.txt", "would overwrite"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(line, message):
    Path("notes.txt").write_text("not a model")
    result = jitcore(f"optimize {line}")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not Path("o.onnx").exists()


def test_a_failed_verification_exits_3(monkeypatch):
    monkeypatch.setattr(registry, "_user_passes", {"relu_to_abs": ReluToAbs()})
    assert jitcore("optimize in.onnx -o o.onnx").exit_code == 3
    assert not Path("o.onnx").exists()


def test_names_from_a_model_stay_text():
    model = build("(float[2] x) => (float[2] y) { y = Add(x) }")
    model.graph.node[0].name = "[red]a\x1b[2J"
    onnx.save(model, "in.onnx")
    message = jitcore("optimize in.onnx -o o.onnx").stderr
    assert "[red]a" in message
    assert "\x1b" not in message


def test_passes_and_info():
    assert "weight_compression     critical" in jitcore("passes").stdout
    assert onnx.__version__ in jitcore("info").stdout
