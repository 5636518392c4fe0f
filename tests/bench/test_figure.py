import importlib
import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from bench import __main__ as command
from bench import figure, machine
from bench.results import Entry, Result, Row

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def peer(monkeypatch, hurried):
    """Every row of the figure gives jitcore a quarter of this peer's size and time."""
    entry = Entry("<peer> & co", {"seconds": 0.008, "bytes": 8e6}, agrees=True)
    ours = Entry("jitcore", {"seconds": 0.002, "bytes": 2e6, "rel_l2": 0.05})
    result = Result([ours, entry, Entry("absent", skipped="absent is not installed")])
    suites = {suite: [Row("another row", pytest.fail)] for suite, _ in figure.ROWS}
    for suite, name in figure.ROWS:
        suites[suite].append(Row(name, lambda: result))
    for suite, rows in suites.items():
        monkeypatch.setitem(sys.modules, f"bench.{suite}", SimpleNamespace(rows=rows.copy))
    monkeypatch.setattr(command, "SUITES", dict.fromkeys(suites, ""))
    monkeypatch.setattr(machine, "BANDWIDTH_BYTES", 2**16)
    return entry


def test_its_rows_exist():
    for suite, name in figure.ROWS:
        assert name in [row.name for row in importlib.import_module(f"bench.{suite}").rows()]


def test_bars_and_texts_are_the_measurements(peer, tmp_path, capsys):
    drawn, results = tmp_path / "drawn.svg", tmp_path / "results.json"
    assert command.main(["--plot", str(drawn), "--json"]) == 0
    panels = ElementTree.parse(drawn).findall(f"{SVG}g")
    assert len(panels) == len(figure.ROWS)
    for panel in panels:
        theirs, ours = (float(bar.get("width")) for bar in panel.iter(f"{SVG}rect"))
        assert ours == pytest.approx(theirs / 4, abs=0.1)
        assert [text.text for text in panel.iter(f"{SVG}text")][2:] in (
            [peer.name, "8.00 MB, 8.00 ms", "jitcore", "2.00 MB, error 0.050, 2.00 ms"],
            [peer.name, "8.00 ms", "jitcore", "2.00 ms"],
        )
    results.write_text(capsys.readouterr().out)
    assert command.main(["--plot", str(tmp_path / "again.svg"), "--results", str(results)]) == 0
    assert (tmp_path / "again.svg").read_text() == drawn.read_text()


def test_a_disagreement_or_a_missing_row_draws_nothing(peer, tmp_path, capsys):
    drawn, results = tmp_path / "drawn.svg", tmp_path / "results.json"
    peer.agrees = False
    assert command.main(["--plot", str(drawn)]) == 1
    assert "disagreed" in capsys.readouterr().err
    results.write_text(json.dumps({"machine": {}, "rows": []}))
    assert command.main(["--plot", str(drawn), "--results", str(results)]) == 1
    assert "it was not run" in capsys.readouterr().err
    assert not drawn.exists()
