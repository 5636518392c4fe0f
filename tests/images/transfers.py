"""Helpers for the tests of `upload` and `prefetch`."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from jitcore import PinnedPool
from jitcore.images import transfer
from tests.images.cases import assert_same_bits, reference


@contextmanager
def small_chunks(nbytes=1000):
    """Small images get what large ones do: many chunks."""
    transfer._uploader.cache_clear()
    try:
        with mock.patch.object(transfer, "CHUNK_BYTES", nbytes):
            yield
    finally:
        transfer._uploader.cache_clear()


def numbered(seed, shape=(4, 3, 10, 20)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def pinned(array, pool=None):
    copy = (pool or PinnedPool()).empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def assert_converted(result, images, **options):
    host = result if isinstance(result, np.ndarray) else result.get()
    assert_same_bits(host, reference(images, **options))
