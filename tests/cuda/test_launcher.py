"""Arguments take the types that a kernel's declaration gives them."""

from types import SimpleNamespace

import numpy as np
import pytest

from jitcore.cuda import launcher, sources
from jitcore.cuda.launcher import kernel, typed

HEADER = """
struct Inner { u8 flag; i64 sizes[2]; };  // struct Outer { i8 decoy; };
struct Outer {
    float scale;
    const float* values;
    Inner inner;
};
"""


def parameters(declaration):
    text = f"KERNEL other(int x) {{}}\nKERNEL k({declaration}) {{}}"
    return sources.parameters(sources.Source("k.cu", text, (("h.cuh", HEADER),)), "k")


def test_numbers_and_pointers():
    found = parameters("const T* __restrict__ x, u8 *y,\n const i32 n, u64 m, float s, bool b")
    assert found == {"x": "u8", "y": "u8", "n": "i4", "m": "u8", "s": "f4", "b": "?"}
    array = SimpleNamespace(data=SimpleNamespace(ptr=512))
    values = list(map(typed, (array, None, np.int64(-3), 1 << 40, 0.5, 1), found.values()))
    assert values == [512, 0, -3, 1 << 40, 0.5, True]
    assert [value.nbytes for value in values] == [8, 8, 4, 8, 4, 1]


def test_a_struct_is_laid_out_as_in_c():
    dtype = parameters("Outer outer")["outer"]
    struct = typed((1.0, 64, (7, [2, 3])), dtype)
    words = np.frombuffer(struct.tobytes(), "u8") & np.uint64([2**32 - 1, 255, 255, 255, 255])
    assert words.tolist() == [0x3F800000, 64, 7, 2, 3]
    assert typed(struct, dtype) is struct


@pytest.mark.parametrize("value", [1 << 31, np.int64(1 << 31)])
def test_a_number_that_does_not_fit_is_refused(value):
    with pytest.raises(OverflowError):
        typed(value, np.dtype("i4"))


def test_what_cannot_be_read_is_named():
    with pytest.raises(SyntaxError, match="'size_t' is no pointer, number or plain struct"):
        parameters("size_t n")
    with pytest.raises(SyntaxError, match=r"zero\.cu has no KERNEL one"):
        kernel("zero.cu", "one")
    with pytest.raises(ValueError, match="longer"):
        kernel("zero.cu", "zero").launch(1, None)


def test_headers_are_found_through_headers():
    assert list(dict(sources.read("zero.cu").headers)) == ["common.cuh", "strided.cuh"]


def test_a_grid_covers_the_work_up_to_what_the_device_can_use(gpu):
    most = gpu.cuda.Device().attributes["MultiProcessorCount"] * launcher.BLOCKS_PER_MULTIPROCESSOR
    assert [launcher.blocks_for(n) for n in (0, 1, 256, 257, 1 << 40)] == [0, 1, 1, 2, most]
