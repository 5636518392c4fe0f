import socket

import huggingface_hub as hub
import onnx
import pytest

from bench import demo
from bench.tools import rel_l2, session
from tests.traps.kit import rand


@pytest.fixture
def endpoint(monkeypatch):
    """The hub's address becomes a port of the test's own, which refuses until told to listen."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}/model.onnx"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "hf_hub_url", lambda *_: url)
        monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        yield port


def test_without_the_hub_the_demo_says_so_and_shrinks_its_own_network(endpoint, tmp_path, capfd):
    assert demo.main([str(tmp_path)]) == 0
    source, target = tmp_path / "small.onnx", tmp_path / "small.mobile.onnx"
    shown = capfd.readouterr().out
    assert "can't be reached" in shown
    assert f"$ jitcore optimize {source} -o {target} --preset mobile" in shown
    assert target.stat().st_size < 0.29 * source.stat().st_size
    outputs = [session(path).run(None, {"image": rand(4, 3, 32, 32)}) for path in (source, target)]
    assert rel_l2(*outputs) < 0.07


def test_a_silent_hub_is_not_waited_for(endpoint, tmp_path, monkeypatch, capsys):
    endpoint.listen()
    monkeypatch.setattr(demo, "HUB_PATIENCE_SECONDS", 0.2)
    onnx.checker.check_model(demo.obtain(tmp_path), full_check=True)
    assert "can't be reached: no answer in 0.2 seconds" in capsys.readouterr().out


def test_a_cached_model_needs_no_hub(endpoint, tmp_path, monkeypatch):
    cached = tmp_path / "blob"
    cached.write_bytes(b"published")
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: str(cached))
    assert demo.obtain(tmp_path / "demo").read_bytes() == b"published"
