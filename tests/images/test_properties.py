"""Every back end gives the formula's bits, whatever the shape, strides and options."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cuda.mirrors import DEVICE_BACKENDS
from tests.images.cases import (
    BACKENDS,
    DTYPES,
    IMAGENET,
    assert_matches_reference,
    assert_same_bits,
    pixels,
    reference,
    statistics,
)

pytestmark = pytest.mark.parametrize("backend", [*BACKENDS, *DEVICE_BACKENDS], ids=repr)
LAYOUTS = [(source, target) for source in ("NCHW", "NHWC") for target in ("NCHW", "NHWC")]
layouts = st.sampled_from(LAYOUTS)


def batch(layout, images, channels, rows, columns):
    if layout == "NHWC":
        return pixels(images, rows, columns, channels)
    return pixels(images, channels, rows, columns)


@settings(max_examples=150)
@given(
    layouts=layouts,
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([1, 3, 4, 19, 70]), st.integers(2, 9), st.integers(2, 99)
    ),
    dtype=st.sampled_from(DTYPES),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_any_batch(backend, layouts, shape, dtype, flags):
    (layout, out_layout), (normalize, swap, crop, listed), channels = layouts, flags, shape[1]
    x = batch(layout, *shape)
    if crop:
        x = x[:, 1:, 1:] if layout == "NHWC" else x[..., 1:, 1:]
    options = statistics(channels) if normalize else {}
    options |= {"layout": layout, "out_layout": out_layout, "swap_rb": swap and channels == 3}
    assert_matches_reference(backend, list(x) if listed else x, dtype=dtype, **options)


VIEWS = {
    "mirrored": lambda x: x[:, :, ::-1],
    "upside down": lambda x: x[::-1, ::-1],
    "reversed channels": lambda x: x[..., ::-1],
    "every other pixel": lambda x: x[:, ::2, ::2],
    "every fifth pixel": lambda x: x[:, :, ::5],
    "turned": lambda x: np.rot90(x, axes=(1, 2)),
    "without alpha": lambda x: np.concatenate([x, x[..., :1]], -1)[..., :3],
    "grey as colour": lambda x: np.broadcast_to(x[..., :1].copy(), x.shape),
    "one column repeated": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
    "mirrored planes": lambda x: np.moveaxis(np.moveaxis(x, -1, 0).copy(), 0, -1)[:, :, ::-1],
    "column-major": np.asfortranarray,
    "one channel": lambda x: x[..., 1:2],
    "two channels": lambda x: x[..., :2],
    "video": lambda x: np.stack([x, x[::-1], x])[:, :, 1:, :-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("out_layout", ["NCHW", "NHWC"])
def test_views(backend, view, out_layout):
    for columns in (7, 37, 250):
        x = VIEWS[view](pixels(2, 18, columns, 3))
        for options in ({}, statistics(x.shape[-1])):
            assert_matches_reference(backend, x, layout="NHWC", out_layout=out_layout, **options)


@pytest.mark.parametrize(("layout", "out_layout"), LAYOUTS)
def test_swapping_leaves_alpha_last(backend, layout, out_layout):
    options = {"layout": layout, "out_layout": out_layout, "swap_rb": True}
    assert_matches_reference(backend, batch(layout, 2, 4, 5, 41), **options, **statistics(4))


@pytest.mark.parametrize(("layout", "out_layout"), LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 3, 3, 5000), (1, 3, 131, 127), (2, 13000, 2, 3)])
def test_more_than_a_tile(backend, layout, out_layout, shape):
    x = batch(layout, *shape)
    for view in (x, x[:, 1:, 1:] if layout == "NHWC" else x[..., 1:, 1:]):
        options = statistics(shape[1])
        assert_matches_reference(backend, view, layout=layout, out_layout=out_layout, **options)


@pytest.mark.parametrize("shape", [(), (1,), (15,), (16,), (33,), (700, 1), (0,), (2, 3, 0, 5)])
def test_any_shape(backend, shape):
    assert_matches_reference(backend, pixels(*shape))


floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
usual = st.floats(2.0**-8, 256, width=32)


@settings(max_examples=150)
@given(
    divisor=usual | floats.filter(lambda value: value > 0),
    mean=st.lists(usual | floats, min_size=3, max_size=3),
    std=st.lists(usual | floats.filter(bool), min_size=3, max_size=3),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(["NCHW", "NHWC"]),
)
def test_every_byte_with_any_numbers(backend, layout, **options):
    planes = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    x = planes if layout == "NCHW" else np.moveaxis(planes, 0, -1).copy()
    assert_matches_reference(backend, x, layout=layout, **options)


TARGETS = {
    "dense": (lambda canvas: canvas[:2], (3, 3, 9, 150)),
    "padded": (lambda canvas: canvas[:, :, 1:-2, 3:-4], (2, 3, 12, 157)),
    "channels last": (lambda canvas: np.moveaxis(canvas, -1, 1), (2, 9, 150, 3)),
    "beside alpha": (lambda canvas: np.moveaxis(canvas[..., :3], -1, 1), (2, 9, 150, 4)),
    "with gaps": (lambda canvas: canvas[..., ::2], (2, 3, 9, 300)),
    "reversed": (lambda canvas: canvas[::-1, ::-1, ::-1], (2, 3, 9, 150)),
    "mirrored": (lambda canvas: canvas[..., ::-1], (2, 3, 9, 150)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("misalignment", [0, 1, 4])
def test_out_is_filled_and_nothing_around_it(backend, target, misalignment):
    view, shape = TARGETS[target]
    x = pixels(2, 9, 150, 3)
    for images, numbers in ((x, IMAGENET), (list(x), IMAGENET), (x, {})):
        options = {"layout": "NHWC", "out_layout": "NCHW", **numbers}
        memory = np.ones(4 * np.prod(shape) + misalignment, np.uint8)
        canvas = memory[misalignment:].view(np.float32).reshape(shape)
        expected, out = canvas.copy(), view(canvas)
        view(expected)[...] = reference(x, **options)
        assert backend.to_float(images, out=out, **options) is out
        assert_same_bits(canvas, expected)
