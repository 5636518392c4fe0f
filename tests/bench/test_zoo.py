import numpy as np
import pytest

from bench import zoo


def test_an_interrupted_build_is_redone_and_a_finished_one_kept(tmp_path, monkeypatch):
    attempts = []

    def build(repo, feed, path):
        attempts.append(feed["x"].tolist())
        path.write_text(f"attempt {len(attempts)}")
        if len(attempts) == 1:
            raise KeyboardInterrupt

    recipe = zoo.Recipe("toy/toy", lambda repo, half: {"x": np.array([half])}, build)
    monkeypatch.setitem(zoo.RECIPES, "toy", recipe)
    monkeypatch.setenv("JITCORE_ZOO", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        zoo.model("toy")
    assert [path.name for path in (tmp_path / "toy").iterdir()] == ["calib.npz"]
    assert zoo.model("toy").read_text() == zoo.model("toy").read_text() == "attempt 2"
    assert attempts == [[0], [0]]
    assert zoo.inputs("toy", "eval")["x"].tolist() == [1]


def test_the_first_sample_keeps_inputs_that_have_no_batch():
    sample = zoo.first_sample({"input": np.zeros((8, 5)), "scales": np.zeros(3)})
    assert {name: array.shape for name, array in sample.items()} == {
        "input": (1, 5),
        "scales": (3,),
    }
