"""What the property tests run on: every row of BACKENDS, held to the formula in NumPy."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np

from jitcore import to_float
from jitcore.cpu.images import geometry
from jitcore.images import functions
from tests.cpu.kit import eager_threads, guarded_outputs

SENTINEL, GUARD = 0xA5, 64
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def statistics(channels):
    return {"mean": np.linspace(0.3, 0.6, channels), "std": np.linspace(0.2, 0.3, channels)}


def reference(
    images, mean=0, std=1, layout="NCHW", out_layout=None, divisor=255, swap_rb=False, dtype=None
):
    x = np.asarray(images)
    axes = {"NCHW": -3, "NHWC": -1}
    if x.ndim > 2:
        x = np.moveaxis(x, axes[layout], -1)
    if swap_rb:
        x = x[..., [2, 1, 0, 3][: x.shape[-1]]]
    with np.errstate(all="ignore"):
        y = (x.astype(np.float32) / np.float32(divisor) - np.float32(mean)) / np.float32(std)
        y = y.astype(dtype or np.float32)
    return np.moveaxis(y, -1, axes[out_layout or layout]) if x.ndim > 2 else y


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_matches_reference(backend, images, **options):
    assert_same_bits(backend.to_float(images, **options), reference(images, **options))


@contextmanager
def as_if_large():
    """Small images get what large ones do: threads, many tiles and streaming stores."""
    functions._prepare.cache_clear()
    with eager_threads(3, round_elements=1000), mock.patch.object(geometry, "TILE_BYTES", 600):
        try:
            yield
        finally:
            functions._prepare.cache_clear()


@dataclass(frozen=True)
class Backend:
    """`to_float` on some device, taking and giving host arrays."""

    name: str
    to_float: Callable

    def __repr__(self):
        return self.name


BACKENDS = [
    Backend("cpu", guarded_outputs()(to_float)),
    Backend("cpu-as-if-large", as_if_large()(guarded_outputs()(to_float))),
]
