"""Running small inputs as large ones are run, and running code in a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from jitcore import Pool
from jitcore.cpu import get_num_threads, kernels, set_num_threads

SENTINEL, GUARD = 0xA5, 64


@contextmanager
def num_threads(count):
    before = get_num_threads()
    set_num_threads(count)
    try:
        yield
    finally:
        set_num_threads(before)


@contextmanager
def eager_threads(count, round_elements=100):
    """Any work gets `count` threads and several rounds, and any output gets streaming stores."""
    limits = {"ELEMENTS_PER_THREAD": 1, "ELEMENTS_PER_ROUND": round_elements, "STREAMING_BYTES": 0}
    with mock.patch.multiple(kernels, **limits), num_threads(count):
        yield


@contextmanager
def guarded_outputs():
    """Outputs start as garbage, between sentinels that must survive."""
    blocks = []

    def empty(pool, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        blocks.append(np.full(size + 2 * GUARD, SENTINEL, np.uint8))
        return blocks[-1][GUARD:-GUARD].view(dtype).reshape(shape)

    with mock.patch.object(Pool, "empty", empty):
        yield
    for block in blocks:
        assert (block[:GUARD] == SENTINEL).all() and (block[-GUARD:] == SENTINEL).all()


def start(script, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=300)[0].strip()
    assert process.returncode == 0
    return output


def run(script, **variables):
    return finish(start(script, **variables))
