import importlib
import json
import sys
from types import SimpleNamespace

import pytest

from bench import __main__ as command
from bench import machine
from bench.harness import Result, Row, Skip, faster
from bench.results import Entry


def measured(agrees):
    entries = [
        Entry("jitcore", {"seconds": 2.5e-7, "spread": 0.03, "gb_per_s": 16.4}),
        Entry("peer", {"seconds": 1e-3, "spread": 0.1, "gb_per_s": 0.0041}, agrees),
        Entry("absent", skipped="absent is not installed"),
    ]
    return Result(entries, [faster("peer", times).judge(entries) for times in (2, 5000)])


def impossible():
    raise Skip("needs a GPU")


@pytest.fixture
def suite(monkeypatch, hurried):
    rows = [
        Row("Right, 4 KB", lambda: measured(True)),
        Row("Wrong, 4 KB", lambda: measured(False)),
        Row("Right, on a device", impossible),
    ]
    monkeypatch.setitem(sys.modules, "bench.toy", SimpleNamespace(rows=lambda: rows))
    monkeypatch.setattr(command, "SUITES", {"toy": "a toy"})
    monkeypatch.setattr(machine, "BANDWIDTH_BYTES", 2**16)


def test_tables(suite, capsys):
    assert command.main(["toy", "--only", "right"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2].startswith("The limit: memory reads at")
    assert lines[5:] == [
        "toy: Right, 4 KB",
        "median spread GB/s",
        "jitcore 250 ns 3% 16.4",
        "peer 1.00 ms 10% 0.00410 agrees",
        "absent skipped: absent is not installed",
        "met: jitcore: speed over peer = 4,000 (goal: at least 2)",
        "MISSED: jitcore: speed over peer = 4,000 (goal: at least 5000)",
        "",
        "toy: Right, on a device",
        "all contenders skipped: needs a GPU",
        "",
        "Goals: 1 met, 1 missed, 0 not judged.",
    ]


def test_json_has_stdout_to_itself(suite, capsys):
    assert command.main(["--json", "--only", "right", "--only", "4 kb"]) == 0
    document = json.loads(capsys.readouterr().out)
    [row] = document["rows"]
    assert document["machine"]["read_gb_per_s"] > 0
    assert (row["suite"], row["name"]) == ("toy", "Right, 4 KB")
    assert row["entries"][0]["figures"]["seconds"] == 2.5e-7
    assert [verdict["met"] for verdict in row["verdicts"]] == [True, False]


def test_a_disagreement_fails_the_run(suite, capsys):
    assert command.main([]) == 1
    assert "DISAGREES" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "hint"), [(["nothing"], "toy"), (["--only", "nothing"], "Right, 4 KB")]
)
def test_a_bad_choice_lists_the_good_ones(suite, capsys, arguments, hint):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize("name", command.SUITES)
def test_every_suite_lists_distinct_rows(name):
    names = [row.name for row in importlib.import_module(f"bench.{name}").rows()]
    assert len(set(names)) == len(names) > 0
