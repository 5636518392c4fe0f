import shutil

import pytest

from jitcore.cpu.cache import KernelCache

SOURCES = ["cpu/simd.py", "cpu/images/driver.py", "formats/table.py"]


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """A stand-in for the installed package, and a home directory."""
    for name in SOURCES:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("# source")
    for name in ("JITCORE_CACHE_DIR", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path


@pytest.fixture
def cache(install):
    return KernelCache(install / "cpu")


def test_an_entry_is_for_one_name_and_target(cache):
    cache.write("k", "zen", b"code")
    found = [cache.read(*key) for key in [("k", "zen"), ("k", "generic"), ("other", "zen")]]
    assert found == [b"code", None, None]


@pytest.mark.parametrize("file", SOURCES)
def test_editing_any_source_retires_every_entry(install, cache, file):
    cache.write("k", "zen", b"code")
    (install / file).write_text("# edited")
    cache.write("compiled meanwhile", "zen", b"code")
    assert len(list(install.rglob("*.kernel"))) == 1
    assert KernelCache(install / "cpu").read("k", "zen") is None  # as in the next process


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_ignored_and_replaced(install, cache, damage):
    cache.write("k", "zen", b"code")
    (entry,) = install.rglob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("k", "zen") is None
    cache.write("k", "zen", b"code")
    assert cache.read("k", "zen") == b"code"


def test_an_entry_under_another_s_name_is_ignored(install, cache):
    cache.write("a", "zen", b"a")
    cache.write("b", "zen", b"b")
    shutil.copy(*sorted(install.rglob("*.kernel")))
    assert cache.read("b", "zen") is None


def test_an_unwritable_install_uses_the_home_directory(install, cache):
    (install / "cpu/__pycache__").touch()  # a file in the way stops even root
    cache.write("k", "zen", b"code")
    assert cache.read("k", "zen") == b"code"
    assert len(list((install / "home/jitcore").iterdir())) == 1


def test_nowhere_to_write_is_no_error(install, cache):
    (install / "cpu/__pycache__").touch()
    (install / "home").touch()
    cache.write("k", "zen", b"code")
    assert cache.read("k", "zen") is None


@pytest.mark.parametrize("variable", ["JITCORE_CACHE_DIR", "NUMBA_CACHE_DIR"])
def test_a_chosen_directory_is_the_only_one(install, cache, monkeypatch, variable):
    monkeypatch.setenv(variable, str(install / "chosen"))
    cache.write("k", "zen", b"code")
    (entry,) = install.rglob("*.kernel")
    assert entry.is_relative_to(install / "chosen")
