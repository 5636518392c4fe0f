import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jitcore import fill_zero
from tests.cuda.mirrors import Mirror, Tensor, few_blocks


def assert_zeroes(memory, view):
    """`view` picks an array out of bytes; those and no others are to become zero."""
    expected = memory.copy()
    fill_zero(view(expected))
    mirror = Mirror(view(memory))
    with few_blocks():
        assert fill_zero(mirror.array) is mirror.array
    mirror.copy_back()
    assert memory.tobytes() == expected.tobytes()


@given(st.data(), st.sampled_from(["u1", "f2", "f4", "c16", "?"]), st.integers(0, 15))
def test_any_view_is_zeroed_and_nothing_else(gpu, data, dtype, offset):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=11))
    axes = data.draw(st.permutations(range(len(shape))))
    steps = st.sampled_from([slice(None), slice(None, None, -1)])
    index = (*(data.draw(steps | st.slices(side)) for side in shape), ...)
    memory = np.ones(np.empty(shape, dtype).nbytes + offset, np.uint8)
    assert_zeroes(memory, lambda m: np.ndarray(shape, dtype, m, offset)[index].transpose(axes))


VIEWS = {
    "long": lambda m: m[3:-5],
    "crop": lambda m: m.view("f4").reshape(-1, 243)[1:, 1:-1],
    "many axes": lambda m: m[: 3**9].reshape([3] * 9)[(slice(0, 2),) * 9],
    "broadcast": lambda m: np.ndarray((5, 40), "u1", m, 1, (0, 1)),
    "sliding windows": lambda m: np.ndarray((5, 40), "u2", m, 0, (6, 4)),
    "some fields": lambda m: m.view([("x", "f4"), ("y", "i4"), ("z", "u1")])[["x", "z"]],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(gpu, view):
    assert_zeroes(np.ones(4 * 3**9, np.uint8), VIEWS[view])


def test_a_tensor_is_zeroed_on_its_own_device(gpu):
    with gpu.cuda.Device(gpu.cuda.runtime.getDeviceCount() - 1):
        array = gpu.asarray(np.ones(100, np.float32))
    tensor = Tensor(array)
    assert fill_zero(tensor) is tensor
    assert not array.get().any()
    assert gpu.cuda.runtime.getDevice() == 0
