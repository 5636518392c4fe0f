"""The terminal report: one screen, and advice that fits the run."""

import json
import re
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

from jitcore.cli.screen import show_on_one_screen
from jitcore.report.summary import grouped
from tests.checkpoints.builders import llama
from tests.cli.kit import jitcore, layers
from tests.traps.kit import rand


@pytest.fixture(autouse=True)
def models(folder):
    onnx.save(layers("last_hidden_state"), "states.onnx")
    onnx.save(layers("logits"), "logits.onnx")
    np.savez("x.npz", x=rand(16, 64))


def rows(text):
    return sum(
        len(textwrap.wrap(line, 80, subsequent_indent=" " * 10)) or 1 for line in text.splitlines()
    )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("states.onnx -o o.onnx", "--weights int8 stores the 32.8 kB of float32"),
        ("states.onnx -o o.onnx --no-verify", "jitcore compare"),
        ("states.onnx -o o.onnx --weights int8", "--data SAMPLES calibrates"),
        ("states.onnx -o o.onnx --weights int4", "The error is large"),
        ("logits.onnx -o o.onnx --data x.npz --max-error 2% --exclude a", "admits a plan"),
        ("llama -o out --weights int8", "--weights int4"),
    ],
)
def test_a_report_fits_one_screen_and_leads_with_what_matters(line, advice):
    llama(Path("llama"))
    text = jitcore(f"optimize {line}").stdout
    labels = [row.split(" ")[0] for row in text.splitlines()]
    assert rows(text) < 24
    assert labels[0] == "Size"
    assert labels.index("Verified") < labels.index("Next") <= 4
    assert advice in text


def test_a_suggested_budget_gives_a_smaller_model():
    line = "optimize logits.onnx -o o.onnx --data x.npz --json --max-error"
    first = json.loads(jitcore(f"{line} 2%").stdout)
    budget = re.match(r"--max-error (\S+)", first["next_steps"][0])[1]
    assert json.loads(jitcore(f"{line} {budget}").stdout)["bytes_after"] < first["bytes_after"]


@pytest.mark.parametrize(
    ("line", "shown"),
    [("states.onnx", False), ("logits.onnx", True), ("states.onnx --metric kl", True)],
)
def test_kl_and_top_answers_are_shown_only_for_scores(line, shown):
    text = jitcore(f"optimize {line} -o o.onnx --weights int8").stdout
    assert ("KL" in text, "top answers" in text) == (shown, shown)


def test_notes_that_do_not_fit_are_counted(capsys):
    notes = [f"note {number} " * 12 for number in range(50)]
    show_on_one_screen([("Verified", "yes")], notes, ["table"])
    text = capsys.readouterr().out
    shown = sum(note.strip() in text for note in notes)
    assert 20 <= rows(text) < 24
    assert f"And {50 - shown} more" in text


def test_notes_that_differ_only_in_names_are_one():
    notes = [f"Output 'present.{number}' is odd." for number in range(60)]
    assert grouped([*notes, "Other."]) == [f"{notes[0]} (59 more like this.)", "Other."]
