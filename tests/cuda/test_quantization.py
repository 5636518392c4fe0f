"""The kernels on layouts larger than the property tests draw, held to the CPU or the reference."""

import mmap
import re
from contextlib import contextmanager, nullcontext
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from jitcore.cuda import quantization, structs, tiling
from jitcore.formats import FLOAT_TYPES, FORMATS, layout_of, pack, reference, scaling
from jitcore.quant import QuantizedTensor, dequantize, quantize
from tests.cuda.test_variants import ptx_of
from tests.quant.cases import (
    Case,
    assert_converts_as_the_reference,
    assert_matches_reference,
    assert_same_bits,
    assert_same_tensor,
    cuda_backend,
    guarded_device_memory,
)

ON_DEVICE = cuda_backend("either", nullcontext, None)  # whichever the `gpu` fixture gives

# shape, axis, block size; the walk, and whether one pass finds the scales and writes the codes
LAYOUTS = [
    ((20_003,), None, None, "RUNS", False),
    ((3, 4096), 0, None, "RUNS", True),
    ((3, 9001), 0, None, "RUNS", True),
    ((2, 16_384), 0, None, "RUNS", True),
    ((2, 16_383), 0, None, "RUNS", False),
    ((700, 27), 0, None, "RUNS", True),
    ((9, 11, 72), 1, None, "RUNS", False),
    ((40, 13, 3, 3), 1, None, "RUNS", False),
    ((61, 100), 1, 32, "RUNS", True),
    ((40, 99), 1, 1, "RUNS", True),
    ((75, 256), 1, 32, "BLOCKS", True),
    ((50, 200), 1, 40, "BLOCKS", True),
    ((37, 256), 0, None, "BLOCKS", True),
    ((100, 264), 0, 32, "COLUMNS", True),
    ((2, 70, 131), 1, 64, "COLUMNS", True),
    ((2, 300, 40), 1, 200, "COLUMNS", False),
    ((150, 134), 1, None, "COLUMNS", False),
    ((1500, 3), 1, None, "COLUMNS", True),
    ((5000, 3), 1, None, "COLUMNS", False),
]
each_layout = pytest.mark.parametrize(
    ("shape", "axis", "block_size", "walk", "one_pass"), LAYOUTS, ids=lambda value: str(value)
)


@each_layout
def test_the_layouts_cover_each_walk(shape, axis, block_size, walk, one_pass):
    layout = layout_of(shape, axis, block_size)
    assert tiling.plan_for(layout).shape.walk == walk
    assert (tiling.one_pass_plan(layout) is not None) == one_pass


@contextmanager
def on_two_blocks():
    """So that the grid strides. Every kernel that runs must be among those that NVRTC is given."""
    listed, launch = (
        {repr(each) for each in quantization.variants()},
        quantization.DeviceKernel.launch,
    )

    def limited(kernel, blocks, *arguments):
        assert repr(kernel) in listed
        launch(kernel, min(blocks, 2), *arguments)

    with mock.patch.object(quantization.DeviceKernel, "launch", limited):
        yield


@each_layout
def test_large_layouts_match_the_cpu(gpu, shape, axis, block_size, walk, one_pass):
    noise = np.random.default_rng(0).standard_t(4, shape)
    for dtype, format, method in [
        (np.float32, "uint4", "minmax"),
        (np.float16, "int8", "minmax"),
        (ml_dtypes.bfloat16, "int4", "mse"),
        (np.float64, "uint8", "mse"),
    ]:
        x = noise.astype(dtype)
        options = {"axis": axis, "block_size": block_size, "method": method}
        expected = quantize(x, format, **options)
        options |= {"method": "minmax", "scale": expected.scale, "zero_point": expected.zero_point}
        with guarded_device_memory(), on_two_blocks():
            q = quantize(gpu.asarray(x), format, axis=axis, block_size=block_size, method=method)
            assert_same_tensor(q.to_host(), expected)
            assert_same_tensor(quantize(gpu.asarray(x), format, **options).to_host(), expected)
            assert_same_bits(dequantize(q, dtype).get(), dequantize(expected, dtype))


@each_layout
def test_large_layouts_match_the_reference(gpu, shape, axis, block_size, walk, one_pass):
    noise = np.random.default_rng(0).standard_t(4, shape)
    searchable = layout_of(shape, axis, block_size).groups <= 600  # the reference is slow
    for dtype, format, search in [
        (np.float32, "int2", False),
        (np.float16, "uint2", True),
        (ml_dtypes.bfloat16, "int16", False),
        (np.float32, "uint16", True),
        (np.float64, "float8_e5m2fnuz", False),
        (np.float16, "float4_e2m1fn", True),
        *([(np.float32, "nf4", False), (np.float16, "nf4", True)] if block_size else []),
    ]:
        case = Case(noise.astype(dtype), FORMATS[format], axis, block_size)
        method = "mse" if search and searchable else "minmax"
        with on_two_blocks():
            assert_matches_reference(ON_DEVICE, case, case.format.signed, method)
            found = ON_DEVICE.quantize(case.x, **case.options)
            given = {"scale": found.scale, "zero_point": found.zero_point}
            assert_same_tensor(ON_DEVICE.quantize(case.x, **case.options, **given), found)


@pytest.mark.parametrize("format", [n for n, row in FORMATS.items() if row.scaling != "float32"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70, 256), 1), ((200, 99), 1), ((100, 132), 0), ((2, 70, 131), 1)], ids=str
)
def test_scales_that_take_a_byte_in_each_walk(gpu, format, shape, axis):
    rng, row = np.random.default_rng(0), FORMATS[format]
    sizes = [1 if each == axis else size for each, size in enumerate(shape)]
    x = np.float32(rng.standard_t(4, shape) * 2 ** rng.uniform(-12, 12, sizes))
    with on_two_blocks():
        for method in ("minmax", "mse"):
            assert_matches_reference(ON_DEVICE, Case(x, row, axis, row.block_size), True, method)


@pytest.mark.parametrize(("format", "tensor_scale"), [("mxfp4", None), ("nvfp4", np.float32(0.3))])
def test_every_byte_is_read_as_its_scale(gpu, format, tensor_scale):
    row = FORMATS[format]
    scale = np.arange(256, dtype=np.uint8).view(row.scale_dtype)
    scale = scale[np.isfinite(scale), None]
    codes = np.resize(np.arange(16, dtype=np.uint8), (scale.size, row.block_size)).view(row.dtype)
    q = QuantizedTensor.from_codes(codes, scale, format=format, tensor_scale=tensor_scale)
    expected = reference.decode(codes, scaling.widen(scale, tensor_scale), None)
    assert_same_bits(ON_DEVICE.dequantize(q), expected)


def ties_of(row):
    if row.codec == "codebook":
        return row.thresholds
    if row.codec == "integer":
        return np.linspace(row.lowest, row.highest - 1, 255).round().astype(np.float32) + 0.5
    values = np.arange(2**row.bits, dtype=np.uint8).view(row.dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    values = np.r_[values, 2 * values[-1] - values[-2]]  # and where overflow begins
    return (values[1:] + values[:-1]) / 2


@pytest.mark.parametrize("format", [n for n, row in FORMATS.items() if row.scaling == "float32"])
def test_values_beside_every_tie_round_as_true_division_does(gpu, format):
    row, rng = FORMATS[format], np.random.default_rng(0)
    all_ones = (np.arange(1, 248, 6) << 23) - 1  # whose reciprocals round worst
    scale = np.r_[rng.integers(1, 247 << 23, 200), all_ones, 1:9].astype(np.int32).view(np.float32)
    with np.errstate(over="ignore"):
        products = (scale[:, None] * ties_of(row)).view(np.int32)
    x = np.concatenate([products + places for places in range(-2, 3)], axis=1).view(np.float32)
    for saturate in (True, False) if row.nan_code else (True,):
        codes = reference.encode(x, scale[:, None], None, row, saturate)
        options = {"axis": 1, "block_size": x.shape[1], "saturate": saturate}
        q = quantize(gpu.asarray(x), format, scale=scale[:, None], **options)
        assert_same_bits(q.data.get(), pack(codes, row))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("format", [n for n, row in FORMATS.items() if row.nan_code][:4])
def test_nan_and_zero_keep_their_signs_in_every_type(gpu, format, dtype):
    x = np.resize([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf], 43).astype(dtype)
    q = ON_DEVICE.quantize(x, format, scale=3, saturate=False)
    assert_converts_as_the_reference(ON_DEVICE, Case(x, FORMATS[format]), q, None, False)


@pytest.mark.parametrize("zero_point", [None, 0])
def test_a_float4_zero_point_clears_the_sign_of_quotients_that_are_zero(gpu, zero_point):
    scale = np.float32([1e-30, 1, 2, 2.0000002, 3, 4, 1e10, 2**100, 3e38])
    limits = np.float32(scale.astype(np.float64) * 2.0**-150).view(np.int32)
    x = -np.maximum(limits[:, None] + np.arange(-2, 3, dtype=np.int32), 0).view(np.float32)
    case = Case(x, FORMATS["float4_e2m1fn"], 0)
    q = ON_DEVICE.quantize(x, **case.options, scale=scale, zero_point=zero_point)
    zeros = None if zero_point is None else np.zeros_like(scale)
    assert_converts_as_the_reference(ON_DEVICE, case, q, zeros)
    assert set(q.codes().view(np.uint8).flat) == ({8} if zero_point is None else {0, 8})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_is_read_and_written_as_on_the_cpu(gpu, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 32)
    with np.errstate(invalid="ignore"):
        largest = np.nan_to_num(np.abs(x[:, -1].astype(np.float32)), nan=1, posinf=1)
    options = {"axis": 0, "scale": largest / np.float32(126)}
    q, expected = quantize(gpu.asarray(x), **options), quantize(x, **options)
    assert_same_tensor(q.to_host(), expected)
    assert_same_bits(dequantize(q, dtype).get(), dequantize(expected, dtype))


@pytest.mark.cuda_host
@pytest.mark.parametrize("format", ["int2", "float4_e2m1fn", "int8", "uint16"])
@pytest.mark.parametrize(("walk", "inner"), [("RUNS", 1), ("COLUMNS", 4)])
def test_indices_reach_beyond_32_bits(simulated, walk, inner, format):
    """Two slabs of 8 elements, far apart in memory that is otherwise never touched."""
    row, unreserved = FORMATS[format], mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # NORESERVE
    far = 2**32 * row.codes_per_byte + 64
    x = np.frombuffer(mmap.mmap(-1, 2 * (far + 8), unreserved), np.float16)
    data = np.frombuffer(mmap.mmap(-1, row.packed_bytes(far + 8), unreserved), np.uint8)
    slabs = np.float16([[0, 1, 1, 0, 1, 0, 0, 1], [1, 1, 0, 1, 0, 1, 1, 1]])
    (x[:8], x[far:]), scale = slabs, np.ones(2 * inner, np.float32)
    tiles = tiling.Tiling(1, 2, far // inner, inner, 8 // inner, 1, 2, 1, 1, 0, 0)
    plan = tiling.TilePlan(tiling.TileShape(walk, tiling.WIDTH if inner == 1 else 4), tiles)
    buffers = x.ctypes.data, list(FLOAT_TYPES).index(x.dtype), data.ctypes.data

    def run(name, *merge):
        arguments = *buffers, *merge, scale.ctypes.data, None
        quantization._launch_tiled(f"{name}.cu", name, plan, structs.row(row), *arguments)
        simulated.cuda.get_current_stream().synchronize()

    run("encode", False)
    codes = reference.encode(slabs, np.float32(1), None, row)
    assert_same_bits(np.r_[data[: row.bits], data[-row.bits :]], pack(codes, row))
    x[:8] = x[far:] = 9
    run("decode")
    assert_same_bits(np.stack([x[:8], x[far:]]), slabs)


@pytest.mark.cuda_host
def test_the_compiler_keeps_loads_and_stores_wide():
    """It has been seen to take vector stores apart, which no result would show."""
    wanted = {"encode": r"ld\.global\S*\.v4\.", "decode": r"st\.global\S*\.v4\."}
    for kernel in quantization.variants():
        if kernel.name in wanted and ("WALK", "RUNS") in kernel.defines:
            ptx = ptx_of((kernel.source, kernel.defines), "sm_90")
            # Each thread moves 32 float32 values.
            assert len(re.findall(wanted[kernel.name], ptx)) >= 8, kernel
            assert kernel.name != "decode" or not re.search(r"st\.global\S*\.v\d\.[ub]16", ptx)
