import pytest


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """No power is lost here, and each run syncs dozens of small files."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
