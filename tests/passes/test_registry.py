from importlib.metadata import EntryPoint

import pytest

import jitcore
from jitcore.passes import registered_passes, registry


class Plugin(jitcore.Pass):
    name, description, impact = "plugin", "Does nothing", "low"

    def run(self, model, config):
        pass


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_passes", {})
    registry._load_plugins.cache_clear()


def test_the_five_passes():
    assert [(step.name, step.impact) for step in registered_passes()] == [
        ("constant_folding", "low"),
        ("dead_code_elimination", "medium"),
        ("operator_fusion", "high"),
        ("layout_optimization", "high"),
        ("weight_compression", "critical"),
    ]


def test_the_decorator_puts_a_pass_before_compression():
    assert jitcore.register_pass(Plugin) is Plugin
    assert registered_passes()[-2] is jitcore.get_pass("plugin")


def test_entry_points_load_and_a_broken_one_is_named(monkeypatch):
    entries = [
        EntryPoint("bad", "no_such_module:Pass", "jitcore.passes"),
        EntryPoint("good", f"{__name__}:Plugin", "jitcore.passes"),
    ]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    with pytest.warns(UserWarning, match="no_such_module"):
        assert jitcore.get_pass("plugin").description == "Does nothing"


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"name": ""}, "needs a name"),
        ({"name": "operator_fusion"}, "built-in"),
        ({"impact": "x"}, "impact"),
    ],
)
def test_unfit_passes(attributes, message):
    with pytest.raises(ValueError, match=message):
        jitcore.register_pass(type("Unfit", (Plugin,), attributes))


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'constant_folding'"):
        jitcore.get_pass("constant_fold")
