"""The CPU kernels: their choice of formula, their bounds, and other processors."""

import ctypes
import mmap
import sys

import ml_dtypes
import numpy as np
import pytest

from jitcore import to_float
from jitcore.cpu.images.arithmetic import table_and_formula
from jitcore.support.pixels import Normalization
from tests.cpu.kit import run
from tests.images.cases import IMAGENET, assert_same_bits, pixels, reference

ON_A_GENERIC_CPU = """
import sys
from tests.images.cases import *
options = {"layout": "NHWC", "out_layout": "NCHW", "dtype": np.float16, "std": (0.3, 0.7, 1e-3)}
assert_matches_reference(BACKENDS[1], pixels(2, 30, 41, 3), **options)
print("compiled" if "numba" in sys.modules else "loaded")
"""


def formula(dtype, divisor=255, mean=(0,), std=(1,)):
    mean, std = (tuple(np.float32(values).tolist()) for values in (mean, std))
    return table_and_formula(Normalization(divisor, mean, std), dtype)[1]


def test_usual_numbers_need_no_division():
    assert formula("float32") == "scale"
    assert formula("float32", **IMAGENET) == "normalize"
    assert formula("bfloat16", **IMAGENET) == "line"


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (ml_dtypes.bfloat16, {"divisor": 1, "mean": (-256,)}, "divide"),  # 257 is a tie
        (np.float16, {"mean": (100 / 255,), "std": (1e-3,)}, "normalize"),  # 100 gives exactly 0
    ],
)
def test_a_formula_that_misses_a_byte_is_not_used(dtype, options, expected):
    x = np.arange(256, dtype=np.uint8)
    assert formula(np.dtype(dtype).name, **options) == expected
    assert_same_bits(to_float(x, dtype=dtype, **options), reference(x, dtype=dtype, **options))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("columns", [5, 16, 47])
def test_nothing_is_read_beyond_the_first_or_last_pixel(columns):
    size = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8)
    page = pages[size:-size]
    page[:] = pixels(size)
    for forbidden in (pages[:size], pages[-size:]):
        address = ctypes.c_void_p(forbidden.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), 0) == 0
    for step, channels in ((1, 1), (3, 3), (4, 3)):
        span = (columns - 1) * step + channels
        for offset in (0, size - span):
            x = np.ndarray((1, columns, channels), np.uint8, page, offset, (0, step, 1))
            for view in (x, x[:, ::-1]) if step == 3 else (x,):
                options = {"layout": "NHWC", "out_layout": "NCHW"}
                assert_same_bits(to_float(view, **options), reference(view, **options))


def test_a_cpu_without_extensions_gives_the_same_bits_and_then_needs_no_numba(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "JITCORE_CACHE_DIR": tmp_path}
    runs = [run(ON_A_GENERIC_CPU, **settings) for _ in range(2)]
    assert runs == ["compiled", "loaded"]
