"""Compiling and loading, in processes of their own."""

import os

import pytest

from jitcore.cpu import cpu_name
from tests.cpu.kit import finish, run, start

ROUND_TRIP = """
import sys, threading
import numpy as np
from jitcore.quant import dequantize, quantize
assert "llvmlite" not in sys.modules and threading.active_count() == 1
assert dequantize(quantize(np.float32([254, -4]))).tolist() == [254, -4]
print("compiled" if "numba" in sys.modules else "loaded")
"""

ON_A_GENERIC_CPU = """
from jitcore.cpu.compiler import target
from jitcore.cpu.floats import converts_float16
from tests.cpu import test_floats
from tests.quant.cases import *
assert not (converts_float16() and target()[0].startswith("x86"))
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

FORK_WHILE_COMPILING = """
import faulthandler, os, sys, threading, time
import numpy as np
from jitcore import quantize
import logging
faulthandler.dump_traceback_later(200, exit=True)
threading.Thread(target=quantize, args=[np.ones(9)], kwargs={"scale": 1.0}).start()
while "numba" not in sys.modules:
    time.sleep(0.001)
if not (child := os.fork()):
    os._exit(int(quantize(np.ones(9), scale=0.5).codes()[0]))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""

NAMESAKES = """
from jitcore.cpu import kernel

class First:
    @kernel
    def answer() -> int:
        return 1

class Second:
    @kernel
    def answer() -> int:
        return 2

print(First.answer(), Second.answer())
"""

ANSWER = """
import sys
from jitcore.cpu import kernel

@kernel
def answer() -> int:
    return {}

print(answer(), "compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.mark.slow
def test_cold_processes_at_once_leave_a_cache_that_needs_no_numba(tmp_path):
    processes = [start(ROUND_TRIP, JITCORE_CACHE_DIR=tmp_path) for _ in range(2)]
    assert "compiled" in [finish(process) for process in processes]
    assert {file.suffix for file in tmp_path.iterdir()} == {".kernel"}
    assert run(ROUND_TRIP, JITCORE_CACHE_DIR=tmp_path) == "loaded"


def test_a_damaged_or_edited_kernel_is_compiled_again(tmp_path):
    def answer(number):
        (tmp_path / "toy.py").write_text(ANSWER.format(number))
        script = f"import runpy; runpy.run_path({str(tmp_path / 'toy.py')!r})"
        return run(script, JITCORE_CACHE_DIR=tmp_path / "cache")

    assert answer(1) == "1 compiled"
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [answer(1), answer(1), answer(2)] == ["1 compiled", "1 loaded", "2 compiled"]


def test_kernels_of_one_name_in_one_file_are_stored_apart(tmp_path):
    (tmp_path / "toy.py").write_text(NAMESAKES)
    script = f"import runpy; runpy.run_path({str(tmp_path / 'toy.py')!r})"
    assert run(script, JITCORE_CACHE_DIR=tmp_path / "cache") == "1 2"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    assert run(FORK_WHILE_COMPILING, JITCORE_CACHE_DIR=tmp_path) == "2"


def test_a_kernel_without_a_source_file_is_not_stored(tmp_path):
    assert run(ANSWER.format(1), JITCORE_CACHE_DIR=tmp_path) == "1 compiled"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_cpu_without_extensions_gives_the_same_bits_even_with_the_jit_disabled(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_DISABLE_JIT": 1, "JITCORE_CACHE_DIR": tmp_path}
    assert run(ON_A_GENERIC_CPU, **settings) == "same bits"


@pytest.mark.slow
def test_every_kind_of_format_on_a_cpu_without_extensions(tmp_path):
    process = start(EVERY_FORMAT, NUMBA_CPU_NAME="generic", JITCORE_CACHE_DIR=tmp_path)
    assert finish(process) == "same bits"


def test_cpu_name_is_one_line():
    assert len(cpu_name().splitlines()) == 1
