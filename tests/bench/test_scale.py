import numpy as np
import pytest

import jitcore
from bench import scale
from bench.large_models import CONTAINERS, Chain
from bench.results import Entry
from bench.tools import Tool, rel_l2

each_container = pytest.mark.parametrize("container", CONTAINERS, ids=lambda c: c.name)


@pytest.fixture
def small(monkeypatch):
    sizes = {"FULL": Chain(10, 64), "TENTH": Chain(1, 64), "TINY": Chain(1, 32), "ROUNDS": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(scale, name, value)


@each_container
def test_a_generated_model_computes_its_chain(container, tmp_path):
    chain = Chain(3, 8)
    first, second, third = chain.weights()
    assert len({weight.tobytes() for weight in (first, second, third)}) == 3
    container.write(chain, tmp_path / container.filename)
    actual = container.run(chain, tmp_path / container.filename)
    assert rel_l2([chain.input() @ first @ second @ third], [actual]) < 1e-5


def test_figures_are_judged_with_start_up_set_aside(small, monkeypatch):
    def measure(command):
        source, target = command[-2:]
        tensors = jitcore.load(source)
        if command[0] == "jitcore":
            jitcore.save(target, tensors)
            return 5 + 0.9 * len(tensors), 100e6 * len(tensors)
        return 1 + 0.3 * len(tensors), 10e6

    monkeypatch.setattr(scale.process, "measure", measure)
    monkeypatch.setattr(scale, "COMPRESS", Tool("", "", lambda *files: ["jitcore", *files]))
    monkeypatch.setattr(scale, "_copying", lambda *_: Tool("", "", lambda *files: ["cp", *files]))
    result = scale.compressing(CONTAINERS[1])
    assert [verdict.value for verdict in result.verdicts] == pytest.approx([1000, 10, 3])
    assert not any(verdict.met for verdict in result.verdicts)
    assert result.entries[0].agrees


def test_wrong_weights_win_nothing(small, monkeypatch):
    def measure(command):
        source, target = (item for item in command if item.endswith(".safetensors"))
        jitcore.save(target, {name: np.flip(w) for name, w in jitcore.load(source).items()})
        return 1, 1

    monkeypatch.setattr(scale.process, "measure", measure)
    result = scale.compressing(CONTAINERS[1])
    assert result.entries[0].agrees is False
    assert [verdict.met for verdict in result.verdicts] == [None] * 3


def test_cleaning_is_held_to_the_better_peer_in_each_respect():
    costs = {"jitcore": (2, 300), "onnxslim": (3, 1000), "onnxsim": (9, 800)}
    entries = [Entry(n, {"process_seconds": s, "peak_bytes": b}) for n, (s, b) in costs.items()]
    speed, memory = (goal.judge(entries) for goal in scale.cleaning_goals("smollm2"))
    assert (speed.value, speed.met, memory.value, memory.met) == (1.5, False, 0.375, True)
    assert scale.cleaning_goals("smollm2")[0].judge(entries[:2]).met is None


@pytest.mark.slow
@each_container
def test_the_real_commands_run(container, small):
    ours, tenth, copy, flushed = scale.compressing(container).entries
    assert (ours.agrees, tenth.agrees) == (True, True)
    assert copy.figures["bytes"] == flushed.figures["bytes"] > 10 * 64 * 64 * 4
    assert ours.figures["bytes"] < 0.35 * copy.figures["bytes"]
