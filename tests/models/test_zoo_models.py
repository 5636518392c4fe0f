"""The command on real models, judged from outside on inputs that it has not seen."""

import json
import subprocess

import onnx
import pytest

from bench import models, zoo
from bench.tools import count_nodes, ours, rel_l2, session

pytestmark = pytest.mark.models


@pytest.fixture
def optimize(tmp_path):
    target, report = tmp_path / "model.onnx", tmp_path / "report.json"

    def run(name, *options):
        source, feed = zoo.model(name), zoo.inputs(name, "eval")
        command = ours(*options, "--report", str(report)).command(str(source), str(target))
        subprocess.run(command, check=True)
        error = rel_l2(*(session(path).run(None, feed) for path in (source, target)))
        measured = json.loads(report.read_text())
        assert measured["bytes_before"] == source.stat().st_size
        assert measured["bytes_after"] == target.stat().st_size
        assert measured["nodes_after"] == count_nodes(onnx.load(target).graph)
        assert measured["verification"]["verified"]
        return measured, error

    yield run
    target.unlink(missing_ok=True)  # pytest keeps its folders, and these files are large


@pytest.mark.parametrize("name", models.MOBILE_MODELS)
def test_the_mobile_preset_leaves_about_a_quarter(optimize, name):
    report, error = optimize(name, "--preset", "mobile")
    assert report["bytes_after"] <= models.MOBILE_SIZE * report["bytes_before"]
    assert error <= models.MOBILE_ERROR
    assert not report["precision_preserved"]


@pytest.mark.parametrize("name", zoo.RECIPES)
def test_cleaning_is_lossless_and_never_grows_a_model(optimize, name):
    report, error = optimize(name)
    assert report["bytes_after"] <= report["bytes_before"]
    assert report["nodes_after"] <= report["nodes_before"]
    assert error <= models.LOSSLESS_ERROR
    assert report["precision_preserved"]
