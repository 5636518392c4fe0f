"""The judge passes every original, and sees each kind of fault."""

import pytest
from onnx import helper

from tests.traps.judge import judge
from tests.traps.kit import CASES, rand, tensor


@pytest.mark.parametrize("name", CASES)
def test_an_unchanged_model_passes(name):
    assert judge(name, CASES[name]()[0]) is None


def change_values(model):
    model.graph.node[-1].op_type = "Abs"


def break_an_edge(model):
    model.graph.node[-1].input[0] = "missing"


def fix_a_dimension(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2


def add_ballast(model):
    model.graph.initializer.append(tensor("ballast", rand(4096)))


def drop_labels(model):
    helper.set_model_props(model, {"stride": "32"})


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (change_values, "values"),
        (break_an_edge, "invalid"),
        (fix_a_dimension, "interface"),
        (add_ballast, "size"),
        (drop_labels, "metadata"),
    ],
)
def test_damage_is_named(damage, kind):
    model, _ = CASES["metadata_props"]()
    damage(model)
    assert judge("metadata_props", model).startswith(f"{kind}:")


def test_a_lossy_case_is_held_to_its_limit():
    model, _ = CASES["w_plain"]()
    model.graph.initializer[0].CopyFrom(tensor("w", rand(128, 64) * 1.1))
    assert judge("w_plain", model, 0.2) is None
    assert "relative L2 error 10.0%" in judge("w_plain", model, 0.05)
