import pytest


@pytest.fixture
def impatient(monkeypatch):
    """A limit that ends a hang soon, and that a small model keeps even on a busy machine."""
    monkeypatch.setenv("JITCORE_RUN_TIMEOUT", "1")
