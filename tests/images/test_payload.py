import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from jitcore.images.options import check_options
from jitcore.images.payload import MOST_WASTE, chunks, pack

OPTIONS = check_options(None, None, 255, "NCHW", None, False, None)


@st.composite
def frame_lists(draw):
    """Frames that are cropped, stepped, flipped, transposed or broadcast alike."""
    shape = draw(st.lists(st.integers(1, 6), max_size=4))
    steps = st.sampled_from([1, 1, 1, -1, 2, -3])
    index = [slice(draw(st.sampled_from([None, size // 2])), None, draw(steps)) for size in shape]
    order = draw(st.permutations(range(len(shape))))
    count = draw(st.sampled_from([None, 1, 3]))
    whole = np.random.default_rng(0).integers(0, 256, (count or 1, *shape), np.uint8)
    frames = [whole[(number, *index, ...)].transpose(order) for number in range(count or 1)]
    if draw(st.booleans()):
        frames = [np.broadcast_to(frame, (2, *frame.shape)) for frame in frames]
    return frames, count


@given(frame_lists(), st.integers(1, 100))
def test_rows_are_ready_exactly_when_their_bytes_were_sent(case, limit):
    frames, count = case
    expected = frames[0] if count is None else np.stack(frames)
    payload = pack(frames, count, OPTIONS)
    assert payload.nbytes <= MOST_WASTE * expected.size
    buffer, sent = np.full(payload.nbytes, -1), 0
    strides = [stride * buffer.itemsize for stride in payload.plan.source_strides]
    seen = np.atleast_1d(as_strided(buffer[payload.origin :], payload.plan.shape, strides))
    for chunk in chunks(payload.parts, limit):
        values = np.concatenate([piece.ravel() for piece in chunk])
        assert values.size <= limit
        buffer[sent : sent + values.size] = values
        sent += values.size
        complete = sum(bool((row >= 0).all()) for row in seen)
        ready = payload.rows_within(sent)
        assert ready == (complete if sent == payload.nbytes or strides[0] > 0 else 0)
    np.testing.assert_array_equal(seen, np.atleast_1d(expected))
