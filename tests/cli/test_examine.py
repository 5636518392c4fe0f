"""`jitcore compare` and `jitcore inspect`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.checkpoints.builders import llama
from tests.cli.kit import jitcore, layers, renamed
from tests.traps.kit import build, f32, rand

SAME = "(float[N,4] x) => (float[N,4] y) { y = Identity(x) }"


def compared(a, b, flags=""):
    for name, model in (("a.onnx", a), ("b.onnx", b)):
        onnx.save(build(model) if isinstance(model, str) else model, name)
    text, data = (jitcore(f"compare a.onnx b.onnx {flags} {more}") for more in ("", "--json"))
    assert (text.exit_code, data.exit_code) == (0, 0)
    return text.stdout, json.loads(data.stdout)


@pytest.mark.parametrize("factor", [1.25, 1000])
def test_error_size_and_latency_however_large_the_difference(factor):
    np.savez("x.npz", x=(x := rand(5, 4)))
    scaled = build("(float[N,4] x) => (float[N,4] y) { y = Mul(x, k) }", k=f32(factor))
    text, found = compared(SAME, scaled, "--data x.npz")
    assert found["rel_l2"] == pytest.approx(factor - 1)
    assert found["differences"][0]["max_abs_error"] == pytest.approx((factor - 1) * abs(x).max())
    assert found["bytes_b"] == Path("b.onnx").stat().st_size
    assert found["speedup"] > 0
    assert "on 5 given samples" in text


@pytest.mark.parametrize("flags", ["", "--data x.npz"])
def test_other_names_types_and_fixed_axes_are_bridged(flags):
    np.savez("x.npz", x=rand(5, 4))
    other = "(float16[1,4] image) => (float16[1,4] out) { out = Identity(image) }"
    text, found = compared(SAME, other, flags)
    assert 0 < found["rel_l2"] < 2**-11
    assert "'y' of A was paired with 'out' of B" in text


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("(float[N,4] x) => (float[4,N] y) { y = Transpose(x) }", "in B"),
        ("(float[N,4] x) => (float[N,4] y) { y = Log(x) }", "NaN or infinite"),
        ("(float[N,4] x) => (float[N,4] y) { y = RandomNormalLike(x) }", "random"),
        ("(float[N,5] x) => (float[N,5] y) { y = Neg(x) }", "B does not run on"),
        ("(float[N,4] x, float[1] z) => (float[N,4] y) { y = Add(x, z) }", "needs the input 'z'"),
    ],
)
def test_what_cannot_be_compared_is_said_and_still_timed(other, cause):
    text, found = compared(SAME, other)
    assert "NOT COMPARED" in text
    assert cause in text
    assert found["rel_l2"] is None
    assert found["latency"]["after_ms"] > 0


def test_an_output_with_two_problems_reports_both():
    Path("samples").mkdir()
    for rows in (4, 3):
        np.savez(f"samples/{rows}.npz", x=-np.ones((rows, 4), np.float32))
    other = "(float[N,4] x) => (float[4,N] y) { t = Transpose(x) y = Log(t) }"
    (found,) = compared(SAME, other, "--data samples")[1]["differences"]
    assert found["problem"] == (
        "float32[3,4] in A, float32[4,3] in B; 16 elements differ by being NaN or infinite"
    )


def test_only_a_real_alert_is_coloured(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    yellow = "\x1b[1;33m"
    onnx.save(renamed(layers(), x="NOT COMPARED", y="NOT VERIFIED"), "in.onnx")
    assert yellow not in jitcore("inspect in.onnx").stdout
    assert f"{yellow}NOT VERIFIED\x1b" in jitcore("optimize in.onnx -o o.onnx --no-verify").stdout


def test_an_extra_output_is_listed():
    more = "(float[N,4] x) => (float[N,4] z, float[N,4] y) { y = Identity(x) z = Neg(x) }"
    _, found = compared(SAME, more)
    assert (found["rel_l2"], found["only_in_b"]) == (0, ["z"])


def test_compare_agrees_with_the_report():
    onnx.save(layers("logits"), "in.onnx")
    check = json.loads(jitcore("optimize in.onnx -o o.onnx --weights int4 --json").stdout)
    (found,) = json.loads(jitcore("compare in.onnx o.onnx --json").stdout)["differences"]
    for key in ("rel_l2", "kl", "top1"):
        assert found[key] == pytest.approx(check["verification"][key])


def test_kl_and_top1_are_taken_only_for_scores():
    _, found = compared(layers("last_hidden_state"), layers("last_hidden_state"))
    assert [(item["kl"], item["top1"]) for item in found["differences"]] == [(None, None)]


def test_a_model_that_takes_no_generated_input_is_called_a_and_needs_samples():
    model = """(float[N] x) => (float[?,?] y) {
        s = Constant<value_ints = [9973, 7919]>() y = Reshape(x, s) }"""
    _, found = compared(model, SAME)
    assert found["reason"].startswith("A refused every generated input")
    assert found["remedy"] == "give real samples with --data"


def test_sizes_are_compared_without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    text, found = compared(layers(), SAME)
    assert "jitcore[runtime]" in text
    assert (found["compared"], found["nodes_a"], found["nodes_b"]) == (False, 3, 1)


@pytest.mark.parametrize("z", ["Sqrt(x)", "Transpose(x)"])
def test_a_script_learns_that_an_output_was_not_compared(z):
    text = "(float[N,4] x) => (float[N,4] y, float[?,?] z) {{ y = Neg(x) z = {} }}"
    _, found = compared(text.format("Abs(x)"), text.format(z))
    assert (found["compared"], found["rel_l2"]) == (False, 0)
    assert "1 of 2 outputs NOT COMPARED" in jitcore("compare a.onnx b.onnx --json").stderr
    assert compared(SAME, SAME)[1]["compared"]


def test_checkpoints_are_compared_by_tensor():
    llama(Path("llama"), sharded=False)
    line = "optimize llama/model.safetensors -o small.safetensors --weights int4 --json"
    errors = {t["name"]: t["error"] or 0 for t in json.loads(jitcore(line).stdout)["tensors"]}
    found = json.loads(jitcore("compare llama small.safetensors --json").stdout)["differences"]
    assert {item["name"]: item["rel_l2"] for item in found} == pytest.approx(errors, rel=1e-3)
    jitcore("optimize llama -o packed --weights int4")
    for other in ("packed", "in.onnx"):
        assert "NOT COMPARED" in jitcore(f"compare llama {other}").stdout
    assert "int32" in jitcore("inspect packed").stdout


def test_inspect_lists_the_interface_operators_and_bytes(monkeypatch):
    onnx.save(layers(), "in.onnx", save_as_external_data=True, location="in.data")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    found = json.loads(jitcore("inspect in.onnx --json").stdout)
    assert found["bytes"] == Path("in.onnx").stat().st_size + Path("in.data").stat().st_size
    assert (found["opsets"], found["operators"]) == ({"ai.onnx": 18}, {"MatMul": 2, "Tanh": 1})
    assert found["tensors"][0] == {
        "name": "w",
        "dtype": "float32",
        "shape": [64, 64],
        "bytes": 16384,
    }
    assert "x: float32[N,64]" in jitcore("inspect in.onnx").stdout


def test_inspect_sees_into_subgraphs_and_constants():
    model = build(
        """(bool c) => (float[2] y) { y = If(c) <
            then_branch = a () => (float[2] p) { p = Constant<value = float[2] {1, 2}>() },
            else_branch = b () => (float[2] q) {
                k = Constant<value = float[2] {3, 4}>()
                q = Neg(k)
            }
        > }"""
    )
    onnx.save(model, "in.onnx")
    found = json.loads(jitcore("inspect in.onnx --json").stdout)
    assert (found["operators"], found["bytes_by_type"]) == ({"Neg": 1, "If": 1}, {"float32": 16})


def test_inspect_reads_every_shard():
    tensors = llama(Path("llama"))
    found = json.loads(jitcore("inspect llama --json").stdout)
    assert {t["name"]: t["bytes"] for t in found["tensors"]} == {
        name: array.nbytes for name, array in tensors.items()
    }


@pytest.mark.parametrize("line", ["inspect no.onnx", "compare in.onnx no.onnx --json"])
def test_a_missing_model_is_bad_input(line):
    result = jitcore(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "no.onnx" in result.stderr


@pytest.mark.parametrize(
    "line", ["inspect in.onnx", "compare in.onnx in.onnx", "optimize in.onnx -o o.onnx --benchmark"]
)
def test_names_stay_text_in_every_command(line, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    odd = "[/b]\x1b[2J\u202e\n"
    onnx.save(renamed(layers(), x=f"x{odd}", y=f"y{odd}", w=f"w{odd}"), "in.onnx")
    text = jitcore(line).stdout
    assert r"x[/b]\x1b[2J\u202e\n" in text
    assert "\x1b[2J" not in text
    assert "\u202e" not in text
