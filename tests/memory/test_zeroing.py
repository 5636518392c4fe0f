import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jitcore import fill_zero
from jitcore.memory import zeroing

LARGE = zeroing.KERNEL_BYTES  # elements


@given(st.data(), st.sampled_from(["u1", ">f4", "c16", "U3", "M8[s]", "?"]), st.booleans())
def test_any_view_is_zeroed_and_nothing_else(data, dtype, kernel):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
    axes = data.draw(st.permutations(range(len(shape))))
    steps = st.sampled_from([slice(None), slice(None, None, -1)])
    index = (*(data.draw(steps | st.slices(side)) for side in shape), ...)
    actual, expected = np.ones(shape, dtype), np.ones(shape, dtype)
    expected[index] = np.zeros((), dtype)
    view = actual[index].transpose(axes)
    with mock.patch.object(zeroing, "KERNEL_BYTES", 0 if kernel else 1 << 30):
        assert fill_zero(view) is view
    assert actual.tobytes() == expected.tobytes()


def test_a_large_array_in_any_order():
    a = np.ones((4099, 2051), np.float32)
    fill_zero(a[1:-1].T[::-1])
    assert a[0].all() and a[-1].all() and not a[1:-1].any()


def test_a_view_of_some_fields_leaves_the_others():
    a = np.ones(LARGE, [("x", "f4"), ("y", "i4"), ("z", "u1")])
    fill_zero(a[["x", "z"]])
    assert a.tolist() == [(0, 1, 0)] * LARGE


def test_objects_are_released():
    item = object()
    references = sys.getrefcount(item)
    a = np.full(LARGE, item)
    assert fill_zero(a).tolist() == [0] * LARGE
    assert sys.getrefcount(item) == references


def test_unfit_arguments():
    with pytest.raises(TypeError, match="NumPy array, got list"):
        fill_zero([1])
    with pytest.raises(ValueError, match="read-only"):
        fill_zero(np.broadcast_to(1, 3))
