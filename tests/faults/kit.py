"""Models that really crash or hang onnxruntime, and ways to run code in another process."""

import multiprocessing
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.traps.kit import build

ROOT = Path(__file__).parents[2]
LOWEST = np.int32([np.iinfo(np.int32).min])

on_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="other processors do not trap on a division"
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and rlimits")

NEG = build("(float[N] x) => (float[N] y) { y = Neg(x) }")
DIVIDE = build("(int32[1] a, int32[1] b) => (int32[1] y) { y = Div(a, b) }")


def crashing():
    """It has the interface of NEG, and divides the lowest integer by -1 on any input.

    It divides one element, as vectors of them do not trap.
    """
    return build(
        """(float[N] x) => (float[N] y) {
            nan = IsNaN(x)
            zeros = Cast<to = 6>(nan)
            zero = ReduceMax(zeros)
            divisor = Sub(zero, one)
            quotient = Div(lowest, divisor)
            wide = Cast<to = 1>(quotient)
            y = Add(x, wide)
        }""",
        one=np.int32([1]),
        lowest=LOWEST,
    )


def endless():
    return build(
        """(float[N] x) => (float[N] y) {
            y = Loop("", go, x) <body = b (int64 i, bool c, float[N] a) => (bool d, float[N] e) {
                d = Identity(c)
                e = Neg(a) }>
        }""",
        go=np.True_,
    )


def start(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **{"cwd": ROOT, **pipes, **options})


def finish(process):
    """What a process printed, which must end well and keep stderr empty."""
    try:
        out, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return out.strip()


def forked(function, *arguments, daemon=False):
    process = multiprocessing.get_context("fork").Process(
        target=function, args=arguments, daemon=daemon
    )
    process.start()
    return process


def status_of(process):
    process.join(120)
    process.kill()
    return process.exitcode


def state_of(pid):
    """The letter that ps shows, or Z for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def pid_of(session):
    pid = session._host._process.pid
    assert pid != os.getpid()
    return pid
