import io
import sys

import pytest

from jitcore.cli.progress import progress_bar

ERASE_LINE, SHOW_CURSOR = "\x1b[2K", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def as_stderr(monkeypatch, stream):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", stream)
    return stream


def test_a_log_gets_no_bar_even_in_colour(monkeypatch):
    log = as_stderr(monkeypatch, io.StringIO())
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress_bar() as progress:
        assert progress is None
    assert log.getvalue() == ""


def test_nothing_is_drawn_before_the_first_call(monkeypatch):
    terminal = as_stderr(monkeypatch, Terminal())
    with progress_bar() as progress:
        assert callable(progress)
    assert terminal.getvalue() == ""


def test_stages_are_text_and_the_bar_is_erased_after_an_error(monkeypatch):
    terminal = as_stderr(monkeypatch, Terminal())
    with pytest.raises(KeyboardInterrupt), progress_bar() as progress:
        progress("first", 0, 0)
        progress("[/bold] {w}\x07", 0, 7)
        progress("[/bold] {w}\x07", 3, 7)
        raise KeyboardInterrupt
    drawn = terminal.getvalue()
    last_frame = drawn.split(ERASE_LINE)[-2]
    assert r"[/bold] {w}\x07" in last_frame
    assert "3/7" in last_frame
    assert "first" in drawn
    assert "first" not in last_frame
    assert SHOW_CURSOR in drawn
    assert drawn.endswith(ERASE_LINE)
