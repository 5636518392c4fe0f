import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jitcore.cpu.memory import gather_bytes, zero_bytes
from tests.cpu.kit import eager_threads, num_threads


@given(st.integers(1, 65), st.integers(0, 3000), st.booleans(), st.integers(1, 3))
def test_zeroing_stays_within_its_range(start, count, streaming, threads):
    memory = np.ones(start + count + 64, np.uint8)
    with eager_threads(threads) if streaming else num_threads(threads):
        zero_bytes(memory[start : start + count])
    assert np.flatnonzero(memory == 0).tolist() == list(range(start, start + count))


@st.composite
def views(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
    whole = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    index = (*(draw(st.just(slice(None)) | st.slices(side)) for side in shape), ...)
    view = whole[index].transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(view, (2, *view.shape)) if draw(st.booleans()) else view


@given(st.lists(views(), max_size=4), st.integers(1, 3))
def test_parts_of_any_strides_are_copied_end_to_end(parts, threads):
    expected = b"".join(part.tobytes() for part in parts)
    target = np.zeros(len(expected) + 70, np.uint8)
    with eager_threads(threads):
        assert gather_bytes(parts, target, threads) == len(expected)
    assert target.tobytes() == expected + bytes(70)
