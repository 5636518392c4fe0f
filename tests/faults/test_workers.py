import math
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitcore import runtime
from jitcore.errors import InvalidValue
from jitcore.runtime import Fault, Killed, Limits, RunError, Runtime, TimedOut
from tests.faults import kit
from tests.faults.kit import DIVIDE, LOWEST, NEG, on_linux, on_x86, pid_of
from tests.traps.kit import build

BYTES = NEG.SerializeToString()
open_session = Runtime().session


def assert_negates(session, size=3):
    x = np.random.default_rng().standard_normal(size, np.float32)
    y = session.run({"x": x})["y"]
    np.testing.assert_array_equal(y, -x, strict=True)
    assert y.flags.writeable and y.flags.aligned


@on_x86
def test_a_crash_is_a_quiet_error_and_the_session_goes_on(capfd):
    session = open_session(DIVIDE.SerializeToString())
    with pytest.raises(Fault, match="SIGFPE"):
        session.run({"a": LOWEST, "b": np.int32([-1])})
    assert session.run({"a": np.int32([6]), "b": np.int32([3])})["y"] == 2
    assert capfd.readouterr() == ("", "")


def test_a_worker_serves_one_session_after_another_but_never_two():
    first = open_session(BYTES)
    pid = pid_of(first)
    assert pid_of(open_session(BYTES)) != pid
    assert_negates(first, 3 << 20)  # more than a pipe holds
    del first
    with pytest.raises(RunError):
        open_session(b"junk")
    assert pid_of(open_session(BYTES)) == pid


def test_a_relative_path_is_ours_not_the_workers(tmp_path, monkeypatch):
    open_session(BYTES).close()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(BYTES)
    assert_negates(open_session((tmp_path / "m.onnx").relative_to(tmp_path)))


def test_a_file_in_a_later_current_folder_hides_no_module(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    runtime.stop_idle_workers()
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # as in a notebook
    monkeypatch.chdir(tmp_path)
    assert pid_of(open_session(BYTES))


@on_linux
def test_nothing_is_written_to_a_worker_that_has_left():
    session = open_session(BYTES)
    runtime.stop_idle_workers()
    pid = pid_of(session)
    session.close()
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    heard = []
    usual = signal.signal(signal.SIGPIPE, lambda *_: heard.append(True))
    try:
        assert_negates(open_session(BYTES))
    finally:
        signal.signal(signal.SIGPIPE, usual)
    assert not heard


def test_limits_grow_with_the_model_and_yield_to_the_user(tmp_path, monkeypatch):
    monkeypatch.delenv("JITCORE_RUN_TIMEOUT", raising=False)
    path = tmp_path / "m.onnx"
    path.write_bytes(build("() => (uint8[N] w) {}", w=np.zeros(10**7, "u1")).SerializeToString())
    assert [Limits().seconds(model) for model in (None, BYTES, path)] == [60, 60, 62]
    for text, seconds in (("0", math.inf), (" 2.5 ", 2.5)):
        monkeypatch.setenv("JITCORE_RUN_TIMEOUT", text)
        assert Limits().seconds(path) == seconds
    assert Limits(fewest_seconds=9).seconds(path) == 9
    for text in ("soon", "-1", "nan"):
        monkeypatch.setenv("JITCORE_RUN_TIMEOUT", text)
        with pytest.raises(InvalidValue, match=f"JITCORE_RUN_TIMEOUT is '{text}'"):
            open_session(BYTES)


@pytest.mark.parametrize("python", ["", "/no/such/python", shutil.which("false")])
def test_without_a_python_to_start_the_model_runs_here(python, monkeypatch):
    runtime.stop_idle_workers()
    monkeypatch.setattr(sys, "executable", python)
    assert_negates(open_session(BYTES))
    with pytest.raises(RunError, match="no process"):
        open_session(BYTES, limits=Limits(memory_bytes=1 << 30))


@pytest.mark.slow
@on_linux
class TestProcesses:
    @pytest.mark.parametrize(
        ("number", "kind", "cause"),
        [
            (signal.SIGSEGV, Fault, "SIGSEGV"),
            (signal.SIGABRT, Fault, "SIGABRT"),
            (signal.SIGKILL, Killed, "lack of memory"),
            (signal.SIGSTOP, TimedOut, "did not finish in 1 s"),
        ],
    )
    def test_each_end_is_named(self, number, kind, cause, impatient):
        session = open_session(kit.endless().SerializeToString())
        pid = pid_of(session)
        threading.Timer(0.05, os.kill, (pid, number)).start()
        with pytest.raises(kind, match=cause):
            session.run({"x": np.float32([1])})
        assert kit.state_of(pid) == "Z"

    def test_the_death_of_an_idle_worker_is_nobodys_fault(self):
        pid = pid_of(open_session(BYTES))
        os.kill(pid, signal.SIGKILL)
        assert_negates(open_session(BYTES))

    def test_a_worker_outlives_the_thread_that_started_it(self):
        runtime.stop_idle_workers()
        with ThreadPoolExecutor(3) as pool:
            sessions = list(pool.map(open_session, [BYTES] * 3))
            list(pool.map(assert_negates, sessions * 30))
        pids = list(map(pid_of, sessions))
        for session in sessions:
            assert_negates(session)
        assert list(map(pid_of, sessions)) == pids and len(set(pids)) == 3

    def test_a_forked_daemon_gets_its_own_worker(self):
        session = open_session(BYTES)
        pid = pid_of(session)

        def child():
            assert_negates(session)
            assert pid_of(session) != pid

        assert kit.status_of(kit.forked(child, daemon=True)) == 0
        assert_negates(session)
        assert pid_of(session) == pid

    def test_a_script_without_a_guard_that_finds_jitcore_on_its_own_path(self, tmp_path):
        """Python starts noisily too, and the folder has changed since the import."""
        shutil.copytree(kit.ROOT / "jitcore", tmp_path / "vendor" / "jitcore")
        with (tmp_path / "vendor/jitcore/runtime/serving.py").open("a") as copy:
            copy.write(f"\nopen({str(tmp_path / 'importers')!r}, 'a').write(f'{{os.getpid()}} ')\n")
        (tmp_path / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
        code = f"""if True:
            import os, sys
            sys.path.insert(0, "vendor")
            from jitcore.runtime import Runtime
            os.chdir("/")
            print(Runtime().session({BYTES!r}).run({{"x": [1.0]}})["y"])
        """
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        assert kit.finish(kit.start(code, cwd=tmp_path, env=environment)) == "hello[-1.]"
        assert len(set((tmp_path / "importers").read_text().split())) == 2  # it, and its worker

    @pytest.mark.parametrize(
        ("number", "frozen"),
        [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGINT, False)],
    )
    def test_a_busy_worker_ends_with_its_parent(self, number, frozen):
        """A frozen worker stands for one in which onnxruntime holds the GIL."""
        code = """if True:
            import numpy as np, os, signal, sys
            from jitcore.runtime import Runtime
            from tests.faults import kit
            signal.signal(signal.SIGINT, signal.default_int_handler)
            session = Runtime().session(kit.endless().SerializeToString())
            if not os.fork():  # it outlives its parent, and must not keep the worker alive
                sys.stdin.read()
                os._exit(0)
            print(kit.pid_of(session), flush=True)
            session.run({"x": np.float32([1])})
        """
        with kit.start(code, stdin=subprocess.PIPE) as parent:
            pid = int(parent.stdout.readline())
            kit.wait_until(lambda: kit.state_of(pid) == "R")
            if frozen:
                os.kill(pid, signal.SIGSTOP)
            parent.send_signal(number)
            kit.wait_until(lambda: kit.state_of(pid) == "Z")

    def test_a_worker_imports_little(self):
        code = "import sys, jitcore.runtime.serving; print(*sys.modules)"
        assert not {"onnx", "onnx_ir", "numba"} & set(kit.finish(kit.start(code)).split())
