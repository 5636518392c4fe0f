import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jitcore.formats import layout_of
from jitcore.formats.reference import group_index


@given(shape=st.lists(st.integers(1, 4), max_size=4).map(tuple), data=st.data())
def test_layout_gives_each_element_the_reference_s_group(shape, data):
    axis = data.draw(st.sampled_from([*range(len(shape)), None]))
    block_size = None if axis is None else data.draw(st.none() | st.integers(1, 5))
    layout = layout_of(shape, axis, block_size)
    outer, along, column = np.indices((layout.outer, layout.length, layout.inner))
    slab = outer * layout.blocks + along // layout.block
    groups = slab % layout.period * layout.inner + column
    expected, scale_shape = group_index(shape, axis, block_size)
    assert groups.ravel().tolist() == expected.ravel().tolist()
    assert layout.scale_shape == scale_shape
    assert layout.group_size == np.bincount(groups.ravel()).max()
