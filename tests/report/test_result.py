import json
import pickle

import pytest

from jitcore import Config, optimize


def types_in(value):
    children = [*value, *value.values()] if isinstance(value, dict) else value
    inner = map(types_in, children) if isinstance(value, dict | list) else ()
    return {type(value)}.union(*inner)


@pytest.fixture
def report():
    config = Config(max_error=0.02, exclude=["v", "nothing"], input_shapes={"x": [8, 64]})
    return optimize("logits.onnx", config=config, data="x.npz", benchmark=True).report


def test_to_dict_holds_only_the_types_of_json(report):
    data = report.to_dict()
    assert all(data[key] for key in ("notes", "next_steps", "trials", "plan", "latency"))
    assert types_in(data) <= {dict, list, str, int, float, bool, type(None)}
    assert json.loads(json.dumps(data)) == data


def test_changing_the_dict_leaves_the_report_alone(report):
    before, data = json.dumps(report.to_dict()), report.to_dict()
    for value in (*data["verification"].values(), *data["passes"][0].values(), *data.values()):
        if isinstance(value, dict | list):
            value.clear()
    assert json.dumps(report.to_dict()) == before


def test_a_report_survives_pickling_and_prints_itself(report):
    copy = pickle.loads(pickle.dumps(report))
    assert copy == report
    assert str(copy) == repr(report)
    assert str(copy).startswith("Size")
