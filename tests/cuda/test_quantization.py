"""The kernels on layouts larger than the property tests draw, held to the CPU's bits."""

import mmap
import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from jitcore.cuda import quantization, tiling
from jitcore.formats import FLOAT_TYPES, FORMATS, layout_of, pack, reference
from jitcore.quant import dequantize, quantize
from tests.cuda.test_variants import ptx_of
from tests.quant.cases import assert_same_bits, assert_same_tensor, guarded_device_memory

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
    assert tiling.plan_for(layout).walk.kind == walk
    assert (tiling.one_pass_plan(layout) is not None) == one_pass


@each_layout
def test_large_layouts_match_the_cpu(gpu, shape, axis, block_size, walk, one_pass):
    noise = np.random.default_rng(0).standard_t(4, shape)
    listed, launched = {repr(each) for each in quantization.variants()}, set()
    launch = quantization.Kernel.launch

    def on_two_blocks(kernel, blocks, *arguments):  # so that the grid strides
        launched.add(repr(kernel))
        launch(kernel, min(blocks, 2), *arguments)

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
        with (
            guarded_device_memory(),
            mock.patch.object(quantization.Kernel, "launch", on_two_blocks),
        ):
            q = quantize(gpu.asarray(x), format, axis=axis, block_size=block_size, method=method)
            assert_same_tensor(q.to_host(), expected)
            assert_same_tensor(quantize(gpu.asarray(x), format, **options).to_host(), expected)
            assert_same_bits(dequantize(q, dtype).get(), dequantize(expected, dtype))
    assert launched <= listed


@pytest.mark.parametrize("format", ["int8", "uint8"])
def test_values_beside_every_tie_round_as_true_division_does(gpu, format):
    row, rng = FORMATS[format], np.random.default_rng(0)
    all_ones = (np.arange(1, 248, 6) << 23) - 1  # whose reciprocals round worst
    scale = np.r_[rng.integers(1, 247 << 23, 200), all_ones, 1:9].astype(np.int32).view(np.float32)
    ties = np.arange(row.lowest, row.highest, dtype=np.float32) + np.float32(0.5)
    products = (scale[:, None] * ties).view(np.int32)
    x = np.concatenate([products + places for places in range(-2, 3)], axis=1).view(np.float32)
    codes = reference.encode(x, scale[:, None], np.zeros(()), row)
    q = quantize(gpu.asarray(x), format, axis=0, scale=scale)
    assert_same_bits(q.data.get(), pack(codes, row))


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
@pytest.mark.parametrize(("walk", "inner"), [("RUNS", 1), ("COLUMNS", 4)])
def test_indices_reach_beyond_32_bits(simulated, walk, inner):
    """Two slabs of 8 elements, far apart in memory that is otherwise never touched."""
    far, unreserved = 2**32 + 64, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    x = np.frombuffer(mmap.mmap(-1, 2 * (far + 8), unreserved), np.float16)
    codes = np.frombuffer(mmap.mmap(-1, far + 8, unreserved), np.int8)
    x[:8], x[far:], scale = range(8), range(10, 18), np.ones(2 * inner, np.float32)
    tiles = tiling.Tiling(1, 2, far // inner, inner, 8 // inner, 1, 2, 1, 1, 0, 0)
    plan = tiling.Plan(tiling.Walk(walk, tiling.WIDTH if inner == 1 else 4), tiles)
    values = x.ctypes.data, list(FLOAT_TYPES).index(x.dtype)
    arguments = *values, codes.ctypes.data, False, scale.ctypes.data, None
    quantization._sweep("encode.cu", "encode", plan, FORMATS["int8"], *arguments)
    simulated.cuda.get_current_stream().synchronize()
    assert (codes[:8].tolist(), codes[far:].tolist()) == ([*range(8)], [*range(10, 18)])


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
