from types import SimpleNamespace
from unittest import mock

import pytest

from jitcore import GpuUnavailable
from jitcore.cuda import compiler, sources
from tests.cuda import shim

SOURCE = sources.Source("k.cu", '#include "h.cuh"', (("h.cuh", "// one"),))


def nvrtc_of(*architectures):
    return SimpleNamespace(getSupportedArchs=lambda: architectures, getVersion=lambda: (13, 0))


@pytest.mark.parametrize(
    ("capability", "target"),
    [(75, "sm_75"), (120, "sm_120"), (101, "compute_90"), (130, "compute_120")],
)
def test_a_device_that_nvrtc_does_not_know_gets_ptx(capability, target):
    assert compiler.architecture(nvrtc_of(75, 90, 120), capability) == target


def test_a_device_that_is_too_old_and_a_missing_nvrtc():
    with pytest.raises(GpuUnavailable, match=r"capability 6\.1, but CUDA 13 needs 7\.5"):
        compiler.architecture(nvrtc_of(75, 90), 61)
    missing = SimpleNamespace(getSupportedArchs=mock.Mock(side_effect=RuntimeError("no libnvrtc")))
    with pytest.raises(GpuUnavailable, match=r"no libnvrtc.*pip install"):
        compiler.architecture(missing, 90)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Asks for code as a new process would, and gives how often NVRTC has run so far."""
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))
    translate = mock.Mock(return_value=b"code")
    monkeypatch.setattr(compiler, "translate", translate)

    def ask(source=SOURCE, defines=(("N", 1),), target="sm_90", version=(13, 0)):
        nvrtc = SimpleNamespace(getVersion=lambda: version)
        assert compiler._compiled.__wrapped__(nvrtc, source, defines, target)[1] == b"code"
        return translate.call_count

    return ask


@pytest.mark.parametrize(
    "change",
    [
        {"source": SOURCE._replace(text="")},
        {"source": SOURCE._replace(headers=(("h.cuh", "// two"),))},
        {"defines": (("N", 2),)},
        {"target": "sm_80"},
        {"version": (13, 1)},
    ],
)
def test_code_on_disk_serves_until_something_changes(compilations, change):
    assert [compilations(), compilations(), compilations(**change), compilations()] == [1, 1, 2, 2]


def test_a_damaged_entry_is_replaced(compilations, tmp_path):
    compilations()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [compilations(), compilations()] == [2, 2]


def test_nowhere_to_write_is_no_error(compilations, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [compilations(), compilations()] == [1, 2]


@pytest.mark.cuda_host
def test_the_real_nvrtc_and_its_stand_in_report_errors_alike():
    from cupy.cuda import nvrtc

    for module in (nvrtc, shim.nvrtc):
        with pytest.raises(GpuUnavailable, match=r"(?s)could not compile k\.cu.*h\.cuh.*oops"):
            compiler.translate(module, SOURCE._replace(headers=(("h.cuh", "oops"),)), (), "sm_90")


@pytest.mark.cuda_host
def test_ptx_for_a_future_device():
    from cupy.cuda import nvrtc

    target = compiler.architecture(nvrtc, 990)
    ptx = compiler.translate(nvrtc, sources.read("zero.cu"), (("THREADS", 256),), target)
    assert b".entry zero(" in ptx and ptx.rstrip().endswith(b"}")
