"""Compiling and loading, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jitcore.cpu import cpu_name, native

ROUND_TRIP = """
import sys, threading
import numpy as np
from jitcore.quant import dequantize, quantize
assert "llvmlite" not in sys.modules and threading.active_count() == 1
assert dequantize(quantize(np.float32([254, -4]))).tolist() == [254, -4]
print("compiled" if "numba" in sys.modules else "loaded")
"""

ON_A_GENERIC_CPU = """
from jitcore.cpu.compiler import converts_float16, target_triple
from tests.cpu import test_floats
from tests.quant.cases import *
assert not (converts_float16() and target_triple().startswith("x86"))
test_floats.test_every_value_widens_exactly(np.float16)
test_floats.test_narrowing_rounds_to_even(np.float16)
x = np.random.default_rng(0).standard_normal((5, 51)).astype(np.float16)
assert_matches_reference(BACKENDS[0], Case(x, FORMATS["uint4"], 1))
print("same bits")
"""

EVERY_FORMAT = """
from tests.quant.cases import *
x = np.random.default_rng(0).standard_t(3, (19, 64)).astype(np.float32)
for format in REPRESENTATIVES:
    for axis, method in [(0, "minmax"), (1, "mse")]:
        case = Case(x, format, axis, format.block_size)
        assert_matches_reference(BACKENDS[0], case, True, method)
print("same bits")
"""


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


@pytest.mark.slow
def test_cold_processes_at_once_leave_a_cache_that_needs_no_numba(tmp_path):
    def run():
        return start(ROUND_TRIP, JITCORE_CACHE_DIR=tmp_path)

    assert "compiled" in [finish(process) for process in (run(), run())]
    assert {file.suffix for file in tmp_path.iterdir()} == {".kernel"}
    assert finish(run()) == "loaded"


def test_a_damaged_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))

    def is_compiled():
        return hasattr(native._load_or_compile("search.set_bar", ()).owner, "native_name")

    assert is_compiled()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [is_compiled(), is_compiled()] == [True, False]


@pytest.mark.slow
def test_a_cpu_without_extensions_gives_the_same_bits_even_with_the_jit_disabled(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_DISABLE_JIT": 1, "JITCORE_CACHE_DIR": tmp_path}
    assert finish(start(ON_A_GENERIC_CPU, **settings)) == "same bits"


@pytest.mark.slow
def test_every_kind_of_format_on_a_cpu_without_extensions(tmp_path):
    process = start(EVERY_FORMAT, NUMBA_CPU_NAME="generic", JITCORE_CACHE_DIR=tmp_path)
    assert finish(process) == "same bits"


def test_cpu_name_is_one_line():
    assert len(cpu_name().splitlines()) == 1
