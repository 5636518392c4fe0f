import inspect
import subprocess
import sys

import onnx_ir as ir
import pytest

import jitcore
from jitcore.optimizer import registered_passes
from tests.graphs import ops
from tests.optimizer.test_pipeline import network


class Plugin(jitcore.Pass):
    name, description, impact = "plugin", "Does nothing", "low"

    def run(self, model, config):
        pass


def test_the_five_passes():
    assert [(step.name, step.impact) for step in registered_passes()] == [
        ("constant_folding", "low"),
        ("dead_code_elimination", "medium"),
        ("operator_fusion", "high"),
        ("layout_optimization", "high"),
        ("weight_compression", "critical"),
    ]


# A pass cannot be unregistered, so this runs in a process of its own.
REGISTERING = """
import sys, jitcore
sys.path.append(sys.argv[1])

class Decorated(jitcore.Pass):
    name = "decorated"
    def run(self, model, config): ...

assert jitcore.register_pass(Decorated) is Decorated
assert isinstance(jitcore.get_pass("decorated"), Decorated)
print(*(item.name for item in jitcore.optimize({}).report.passes[-3:]))
"""


def test_registered_and_installed_passes_come_before_compression(tmp_path):
    (package := tmp_path / "plugins-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    entries = "[jitcore.passes]\nbad = no_such_module:Pass\ngood = plugins:Plugin\n"
    (package / "entry_points.txt").write_text(entries)
    (tmp_path / "plugins.py").write_text(f"import jitcore\n{inspect.getsource(Plugin)}")
    command = [sys.executable, "-c", REGISTERING, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["decorated", "plugin", "weight_compression"]
    assert "plugin no_such_module:Pass was left out" in done.stderr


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


def test_a_built_in_pass_can_be_run_by_hand():
    model, folding = ir.from_proto(network()), jitcore.get_pass("constant_folding")
    assert folding.why_not(model, jitcore.Config(level=0)) == "needs level 1"
    assert folding.why_not({}, jitcore.Config()) == "a mapping has no graph"
    assert folding.why_not(model, jitcore.Config()) is None
    folding.run(model, jitcore.Config())
    assert "Neg" not in ops(ir.to_proto(model))

    jitcore.get_pass("weight_compression").run(model, jitcore.Config(weights="int8"))
    assert ir.DataType.INT8 in {v.const_value.dtype for v in model.graph.initializers.values()}
