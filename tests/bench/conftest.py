import pytest

from bench import timing, tools


@pytest.fixture
def hurried(monkeypatch):
    """Short turns and no waiting: for tests of what is reported, not of how well it is timed."""
    monkeypatch.setattr(timing, "settle", lambda: None)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.001)
    monkeypatch.setattr(tools, "PROCESS_RUNS", 1)
