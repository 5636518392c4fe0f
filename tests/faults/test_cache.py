"""The compile cache, under whole processes that need a kernel."""

import os

import pytest

from tests.faults import kit

pytestmark = [pytest.mark.slow, kit.on_linux]

QUANTIZE = """
import resource, sys
import numpy as np, jitcore
if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(jitcore.to_float(np.uint8([0, 1, 255]), divisor=2).tolist())
"""
RIGHT = "[0.0, 0.5, 127.5]"


def start(cache, *arguments):
    environment = {**os.environ, "JITCORE_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
    return kit.start(QUANTIZE, *arguments, env=environment)


def test_two_runs_share_a_cold_cache_and_a_third_mends_it(tmp_path):
    assert list(map(kit.finish, [start(tmp_path), start(tmp_path)])) == [RIGHT, RIGHT]
    entries = sorted(tmp_path.iterdir())
    assert {entry.suffix for entry in entries} == {".kernel"}
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-200] + b"\xcc" * 200)
    assert kit.finish(start(tmp_path)) == RIGHT
    assert sorted(tmp_path.iterdir()) == entries
    assert not any(entry.read_bytes().endswith(b"\xcc" * 200) for entry in entries)


def test_a_full_disk_costs_only_the_compilation(tmp_path):
    assert kit.finish(start(tmp_path, "full")) == RIGHT
    assert not list(tmp_path.iterdir())
