"""Programs written against a release, and what they stored, keep working."""

import base64
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import jitcore
from tests.release import record


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_bytes())


def test_every_public_name_takes_the_same_arguments(release):
    today = record.interface()
    assert not release["interface"].keys() - today.keys()
    for name, then in release["interface"].items():
        ordered, _, named = then.partition("*")
        assert today[name].split()[: len(ordered.split())] == ordered.split(), name
        assert set(named.split()) <= set(today[name].split()), name


def test_every_command_keeps_its_flags(release):
    today = record.flags()
    for command, flags in release["flags"].items():
        assert set(flags.split()) <= set(today[command].split()), command


def assert_tensors_are_whole(tensors, release):
    for name, text in release["dequantized"].items():
        expected = np.array(text.split(), np.float32).reshape(record.VALUES.shape)
        assert tensors[name].format == name
        np.testing.assert_array_equal(jitcore.dequantize(tensors[name]), expected, strict=True)


def test_saved_tensors_load(release, tmp_path):
    (path := tmp_path / "saved.safetensors").write_bytes(base64.b64decode(release["saved_tensors"]))
    tensors = jitcore.load(path)
    assert_tensors_are_whole(tensors, release)
    np.testing.assert_array_equal(tensors["plain"], record.VALUES, strict=True)


def test_pickled_tensors_load(release):
    assert_tensors_are_whole(pickle.loads(base64.b64decode(release["pickled_tensors"])), release)


def test_a_config_loads_from_its_pickle_and_from_its_json(release):
    expected = jitcore.Config(**record.SETTINGS)
    assert pickle.loads(base64.b64decode(release["pickled_config"])) == expected
    assert jitcore.Config.from_dict(release["config"]) == expected


def test_the_plan_of_a_report_replays(release):
    model, data = record.layer()
    plan = jitcore.Config.from_dict(release["report"]["plan"])
    (today,) = jitcore.optimize(model, config=plan, data=data).report.to_dict()["tensors"]
    (then,) = release["report"]["tensors"]
    assert today["error"] == pytest.approx(then.pop("error"), rel=0.02)  # BLAS differs by CPU
    assert {key: today[key] for key in then} == then


def fields(value, path=""):
    """Where each value lies in a JSON document, with its type."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    return {(path, None if value is None else type(value))}


def test_a_report_keeps_its_fields_and_their_types(release):
    assert not fields(release["report"]) - fields(record.report())
