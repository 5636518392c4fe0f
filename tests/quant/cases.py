"""What the property tests run on: every row of BACKENDS, with every row of FORMATS."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from jitcore import DevicePool
from jitcore.cpu.quantization import launch
from jitcore.cuda.device import cupy
from jitcore.formats import FORMATS, Format, layout_of, pack, reference, scaling
from jitcore.quant import dequantize, quantize
from tests.cpu.kit import GUARD, SENTINEL, eager_threads, guarded_outputs
from tests.cuda.fixtures import simulation


@contextmanager
def guarded_device_memory():
    """The same on a device, for scratch arrays too. The pool's rounding would hide an overrun."""
    blocks = []

    def empty(pool, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        blocks.append(cupy().asarray(np.full(size + 2 * GUARD, SENTINEL, np.uint8)))
        return cupy().ndarray(shape, dtype, blocks[-1][GUARD:].data)

    with mock.patch.object(DevicePool, "empty", empty):
        yield
    for block in (block.get() for block in blocks):
        assert (block[:GUARD] == SENTINEL).all() and (block[-GUARD:] == SENTINEL).all()


def with_same_strides_on_device(x):
    """A device array with the values and strides of `x`. What is unaligned stays so by one item."""
    if not x.size or not x.dtype.isnative:
        return cupy().asarray(x.astype(x.dtype.newbyteorder("=")))
    low, high = np.lib.array_utils.byte_bounds(x)
    start = x.ctypes.data - low + (0 if x.flags.aligned else x.itemsize)
    memory = np.zeros(high - low + x.itemsize, np.uint8)
    np.ndarray(x.shape, x.dtype, memory, start, x.strides)[...] = x
    return cupy().ndarray(x.shape, x.dtype, cupy().asarray(memory)[start:].data, x.strides)


@contextmanager
def as_if_large(thread_count):
    """Small arrays get what large ones do: threads, pieces, tiles and streaming stores."""
    with eager_threads(thread_count), mock.patch.object(launch, "TILE_ELEMENTS", 40):
        yield


@dataclass(frozen=True)
class Backend:
    """The public functions on some device, taking and giving host arrays."""

    name: str
    quantize: Callable
    dequantize: Callable
    marks: tuple = ()


def cuda_backend(name, runtime, mark):
    def quantize_there(x, *arguments, **options):
        with runtime(), guarded_device_memory():
            q = quantize(with_same_strides_on_device(np.asarray(x)), *arguments, **options)
            assert isinstance(q.data, cupy().ndarray)
            return q.to_host()

    def dequantize_there(q, dtype=None):
        with runtime(), guarded_device_memory():
            return dequantize(q.to_device(), dtype).get()

    return Backend(name, quantize_there, dequantize_there, (mark,))


BACKENDS = [
    Backend("cpu", guarded_outputs()(quantize), guarded_outputs()(dequantize)),
    cuda_backend("simulated", simulation, pytest.mark.cuda_host),
    cuda_backend("gpu", nullcontext, pytest.mark.gpu),
]
# One format for each way of encoding and packing, for tests that vary something else.
REPRESENTATIVES = list({(f.codec, f.bits, f.scaling): f for f in FORMATS.values()}.values())
# Groups that run across rows have kernels of their own. To save compiling them all, the other
# formats get them only in the slow tests.
IN_EVERY_LAYOUT = {"int8", "uint8", "int4", "uint4", "nvfp4"}

# The table in docs/arrays.md: minmax moves x by no more than max(a * |x|, b * scale).
ERROR_BOUNDS = {
    **{name: (0, 1 / 2) for name, row in FORMATS.items() if row.codec == "integer"},
    "float8_e4m3fn": (1 / 16, 2**-10),
    "float8_e4m3fnuz": (1 / 16, 2**-11),
    "float8_e5m2": (1 / 8, 2**-17),
    "float8_e5m2fnuz": (1 / 8, 2**-18),
    "float4_e2m1fn": (1 / 5, 1 / 4),
    "mxfp8": (1 / 8, 2**-10),
    "mxfp4": (1 / 4, 1 / 4),
    "nvfp4": (1 / 5, 1 / 4),
    "nf4": (0, 0.152),
}


def error_bound(format, x, scale):
    """How far minmax may move each element: the format's bound, plus float32's rounding."""
    of_value, of_scale = ERROR_BOUNDS[format.name]
    x, scale = np.abs(x).astype(np.float64), scale.astype(np.float64)
    if format.codec == "integer":
        rounding = 2.0**-22 * (x + 2**format.bits * scale)
    else:
        rounding = 2.0**-22 * x + 2.0**-150
    return np.maximum(of_value * x, of_scale * scale) + rounding


@dataclass(frozen=True)
class Case:
    x: np.ndarray
    format: Format
    axis: int | None = None
    block_size: int | None = None

    @property
    def options(self):
        return {"format": self.format.name, "axis": self.axis, "block_size": self.block_size}

    @property
    def groups(self):
        return reference.group_index(self.x.shape, self.axis, self.block_size)[0]

    @property
    def scale_shape(self):
        return reference.group_index(self.x.shape, self.axis, self.block_size)[1]

    def spread(self, parameter):
        """A scale or zero point for each element."""
        return None if parameter is None else parameter.ravel()[self.groups]

    def scales(self, q):
        """The float32 scale of each element."""
        return self.spread(scaling.widen(q.scale, q.tensor_scale))

    def symmetry(self, wanted):
        """Only integers can be affine."""
        return wanted or self.format.codec != "integer"


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_integers = f"u{actual.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(as_integers), expected.view(as_integers))


def assert_same_values(actual, expected):
    """The same bits, except that one NaN is as good as another."""
    both = np.isnan(actual) & np.isnan(expected)
    assert_same_bits(np.where(both, expected, actual), expected)


def assert_same_tensor(actual, expected):
    assert_same_bits(actual.data, expected.data)
    assert_same_bits(actual.scale, expected.scale)
    assert actual.tensor_scale == expected.tensor_scale
    assert (actual.zero_point is None) == (expected.zero_point is None)
    if expected.zero_point is not None:
        assert_same_bits(actual.zero_point, expected.zero_point)


def assert_matches_reference(backend, case, symmetric=False, method="minmax"):
    symmetric = case.symmetry(symmetric)
    q = backend.quantize(case.x, **case.options, symmetric=symmetric, method=method)
    scale, zero = reference.find_parameters(
        case.x, case.format, case.axis, case.block_size, symmetric, method
    )
    assert q.tensor_scale == reference.find_tensor_scale(case.x, case.format)
    assert_same_bits(q.scale, scale)
    if symmetric and case.format.signed:
        assert q.zero_point is None
    else:
        assert_same_bits(q.zero_point, zero)
    assert_converts_as_the_reference(backend, case, q, q.zero_point)


def assert_converts_as_the_reference(backend, case, q, zero, saturate=True):
    scale, zero = case.scales(q), case.spread(zero)
    codes = reference.encode(case.x, scale, zero, case.format, saturate)
    assert_same_bits(q.data, pack(codes, case.format))
    with np.errstate(all="ignore"):
        values = reference.decode(codes, scale, zero, case.format).astype(case.x.dtype)
    assert_same_values(backend.dequantize(q, case.x.dtype), values)


# Lengths on both sides of whole vectors, so that values land in heads, bodies and tails.
_LENGTHS = st.sampled_from([1, 2, 3, 5, 15, 16, 17, 31, 32, 33, 48, 64, 67])
_SHAPES = st.one_of(
    st.tuples(_LENGTHS, st.integers(1, 5)),
    st.tuples(st.integers(1, 9), _LENGTHS),
    st.tuples(st.integers(1, 3), st.integers(1, 5), _LENGTHS),
    st.tuples(st.integers(1, 300)),
    st.lists(st.integers(0, 3), max_size=4).map(tuple),
)


@st.composite
def values(draw, shape, dtype, finite=True):
    """Noise, ties or a constant at any magnitude, with a few extreme values dropped in."""
    info = ml_dtypes.finfo(np.float32 if dtype == np.float64 else dtype)
    largest, tiniest = float(info.max), float(info.smallest_subnormal)
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    pattern = draw(
        st.sampled_from(["noise", "noise", "positive", "negative", "ties", "constant", "zeros"])
    )
    x = {
        "noise": rng.standard_t(4, shape),
        "positive": rng.random(shape),
        "negative": -rng.random(shape),
        "ties": rng.integers(-30, 31, shape) / 2,
        "constant": np.full(shape, 1.7),
        "zeros": np.zeros(shape),
    }[pattern]
    edges = [tiniest, 100 * tiniest, float(info.smallest_normal), largest / 2, largest]
    magnitude = draw(st.just(1.0) | st.sampled_from(edges) | st.floats(tiniest, largest))
    x = np.array(np.clip(x * magnitude, -largest, largest))
    extremes = [0.0, 7.0, 127.0, *edges] + ([] if finite else [np.inf, np.nan])
    for _ in range(draw(st.integers(0, 3)) if x.size else 0):
        where = draw(st.just(-1) | st.integers(0, x.size - 1))
        x.flat[where] = draw(st.sampled_from(extremes)) * draw(st.sampled_from([1, -1]))
    return x.astype(dtype)


@st.composite
def cases(draw, formats=FORMATS, dtype=np.float32, finite=True, every_layout=False):
    format = draw(st.sampled_from([FORMATS.get(row, row) for row in formats]))
    shape = draw(_SHAPES)
    if format.block_size is None:
        axes, block_size = [*range(len(shape)), None], draw(st.none() | _LENGTHS)
    else:
        shape = shape or (1,)
        free = format.scaling == "float32"
        axes, block_size = range(len(shape)), draw(_LENGTHS) if free else format.block_size
    if not every_layout and format.name not in IN_EVERY_LAYOUT:
        axes = [axis for axis in axes if layout_of(shape, axis, block_size).inner == 1]
    axis = draw(st.sampled_from(axes))
    x = draw(values(shape, dtype, finite))
    return Case(x, format, axis, None if axis is None else block_size)


@st.composite
def parameters(draw, case):
    """A scale and a zero point to give. Powers of two make exact ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape, format = case.scale_shape, case.format
    if format.scaling == "e8m0":
        kinds = [[1, 0.5, 2], [2.0**-7, 2.0**5], [2.0**-127, 2.0**-126, 2.0**127]]
    else:
        kinds = [[1, 0.5, 2], [0.1, 0.013, 1 / 3], [1e-45, 1e-38, 3e38]]
    scale = rng.choice(np.float32(draw(st.sampled_from(kinds))), prod(shape)).reshape(shape)
    ends = (format.lowest, format.highest) if format.codec == "integer" else (0, 0)
    zero = rng.integers(*ends, prod(shape), endpoint=True).reshape(shape).astype(format.dtype)
    has_zero = format.block_size is None and draw(st.booleans())
    return scale.astype(format.scale_dtype), zero if has_zero else None
