import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from jitcore.formats import FORMATS, pack, unpack


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@settings(max_examples=10)
@given(data=st.data())
def test_packing_is_onnx_s_and_unpacking_undoes_it(format, data):
    bits = data.draw(st.lists(st.integers(0, 2**format.bits - 1), max_size=9))
    codes = np.array([bits] * 3, f"u{format.dtype.itemsize}").view(format.dtype).T
    packed = pack(codes, format)
    assert packed.tobytes() == numpy_helper.from_array(codes).raw_data
    assert packed.size == format.packed_bytes(codes.size)
    restored = unpack(packed, format, codes.shape)
    assert (restored.dtype, restored.tobytes()) == (codes.dtype, codes.tobytes())
