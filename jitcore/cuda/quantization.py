"""Quantizing and dequantizing on the current device and stream: which kernels run, in what order.

Nothing is checked here. Arrays are C-contiguous and of the sizes that the layout says. Values and
codes are aligned to 16 bytes, and codes that are to be written are padded to `CODE_PADDING` bytes.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from jitcore.cuda import structs
from jitcore.cuda.device import DeviceArray
from jitcore.cuda.launcher import DeviceKernel, blocks_for, kernel
from jitcore.cuda.tiling import (
    LONG_RUN_THREADS,
    NARROW_WIDTH,
    WIDTH,
    TilePlan,
    TileShape,
    one_pass_plan,
    plan_for,
    shares_bytes,
)
from jitcore.formats import FLOAT_TYPES, FORMATS, Format, Layout, TensorArrays, layout_of

Allocate: TypeAlias = Callable[[int, Any], DeviceArray]

CODE_PADDING = 4  # codes that share bytes are merged by atomics, which take whole words
_SEARCH_BYTES = 16  # the kernels' struct Search
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(FLOAT_TYPES)}


def encode(arrays: TensorArrays, format: Format, layout: Layout, saturate: bool = True) -> None:
    """Write the codes of the values, with the scales and zero points given."""
    outputs = _prepared_codes(arrays, format, layout)
    arguments = *_with_type(arrays.values), *outputs, arrays.scale, arrays.zero_point
    row = structs.row(format, arrays.tensor_scale, saturate)
    _launch_tiled("encode.cu", "encode", plan_for(layout), row, *arguments)


def decode(arrays: TensorArrays, format: Format, layout: Layout) -> None:
    """Write the values of the codes."""
    # One store for each vector, so that a warp fills whole sectors at once.
    plan = plan_for(layout, WIDTH if arrays.values.itemsize == 2 else NARROW_WIDTH)
    arguments = *_with_type(arrays.values), arrays.codes, arrays.scale, arrays.zero_point
    _launch_tiled("decode.cu", "decode", plan, structs.row(format, arrays.tensor_scale), *arguments)


def largest_magnitude(values: DeviceArray, allocate: Allocate) -> float:
    """As a float32. It is not finite if any value is not. This waits."""
    reach, plan = _zeros(allocate, 1, np.uint32), plan_for(layout_of((values.size,), None, None))
    arguments = *_with_type(values), reach, reach, True
    row = structs.row(FORMATS["nvfp4"])  # any would do; this one is compiled for the caller anyway
    _launch_tiled("totals.cu", "ranges", plan, row, *arguments)
    return float(reach.get().view(np.float32)[0])


def fit_and_encode(
    arrays: TensorArrays,
    format: Format,
    layout: Layout,
    symmetric: bool,
    searching: bool,
    allocate: Allocate,
) -> bool:
    """Write scales, zero points and codes, and wait. Return False if a value is not finite."""
    failed = _zeros(allocate, 1, np.uint32)
    values, parameters = _with_type(arrays.values), (arrays.scale, arrays.zero_point)
    row, trials = structs.row(format, arrays.tensor_scale), structs.trials(format)
    arguments: tuple[Any, ...]
    if plan := one_pass_plan(layout):
        outputs = *_prepared_codes(arrays, format, layout), *parameters
        arguments = *values, *outputs, symmetric, failed, trials
        _launch_tiled("quantize.cu", "quantize", plan, row, *arguments, SEARCH=searching)
        return not failed.get()[0]

    plan, groups = plan_for(layout), layout.groups
    aboves, belows = _zeros(allocate, groups, np.uint32), _zeros(allocate, groups, np.uint32)
    searches = allocate(groups * _SEARCH_BYTES, np.uint8) if searching else None
    _launch_tiled("totals.cu", "ranges", plan, row, *values, aboves, belows, symmetric)
    arguments = aboves, belows, *parameters, searches, symmetric, failed
    _for_groups("fit_groups", groups, row, *arguments)
    if searching:
        totals = _zeros(allocate, groups, np.uint64)
        for trial in range(trials.total):
            arguments = *values, searches, arrays.zero_point, trial, totals, trials
            _launch_tiled("totals.cu", "errors", plan, row, *arguments)
            arguments = totals, searches, arrays.scale, trial, layout.group_size, trials
            _for_groups("keep_best_scales", groups, row, *arguments)
    encode(arrays, format, layout)
    return not failed.get()[0]


def are_usable(
    scale: DeviceArray, zero_point: DeviceArray | None, format: Format, allocate: Allocate
) -> bool:
    """Whether every scale is positive and finite, and every zero point a code. This waits."""
    failed = _zeros(allocate, 1, np.uint32)
    _for_groups("check_groups", scale.size, structs.row(format), scale, zero_point, failed)
    return not failed.get()[0]


def unpack(data: DeviceArray, codes: DeviceArray, format: Format) -> None:
    """Write a byte for each packed code."""
    sign = -format.lowest if format.codec == "integer" else 0
    arguments = data, codes, codes.size, format.bits, sign
    kernel("unpack.cu", "unpack").launch(blocks_for(codes.size), *arguments)


def variants() -> Iterator[DeviceKernel]:
    """Every kernel that this module can launch."""
    runs, blocks = TileShape("RUNS", WIDTH), TileShape("BLOCKS", WIDTH)
    columns = TileShape("COLUMNS", NARROW_WIDTH)
    long_runs = TileShape("RUNS", WIDTH, LONG_RUN_THREADS)
    narrow = TileShape("RUNS", NARROW_WIDTH), TileShape("BLOCKS", NARROW_WIDTH)
    for codec in dict.fromkeys(map(structs.codec, FORMATS.values())):
        for shape in (runs, blocks, columns):
            yield _tiled("encode.cu", "encode", codec, shape)
        for shape in (runs, blocks, columns, *narrow):
            yield _tiled("decode.cu", "decode", codec, shape)
        for shape in (runs, blocks, columns, long_runs):
            for searching in (False, True):
                yield _tiled("quantize.cu", "quantize", codec, shape, SEARCH=searching)
        for shape in (runs, columns):
            for name in ("ranges", "errors"):
                yield _tiled("totals.cu", name, codec, shape)
        for name in ("fit_groups", "keep_best_scales", "check_groups"):
            yield _with_codec("groups.cu", name, codec)
    yield kernel("unpack.cu", "unpack")


def _launch_tiled(
    file: str,
    name: str,
    plan: TilePlan,
    row: structs.FormatArgument,
    *arguments: Any,
    **defines: int,
) -> None:
    found = _tiled(file, name, row.codec, plan.shape, **defines)
    found.launch(blocks_for(plan.tiling.steps, 1), *arguments, row.fields, tuple(plan.tiling))


def _for_groups(name: str, groups: int, row: structs.FormatArgument, *arguments: Any) -> None:
    found = _with_codec("groups.cu", name, row.codec)
    found.launch(blocks_for(groups), *arguments, groups, row.fields)


def _tiled(
    file: str, name: str, codec: structs.CodecSource, shape: TileShape, **defines: int
) -> DeviceKernel:
    return _with_codec(
        file, name, codec, WALK=shape.walk, WIDTH=shape.width, THREADS=shape.threads, **defines
    )


def _with_codec(
    file: str, name: str, codec: structs.CodecSource, /, **defines: int | str
) -> DeviceKernel:
    return kernel(file, name, **structs.macros(codec), **defines)


def _prepared_codes(
    arrays: TensorArrays, format: Format, layout: Layout
) -> tuple[DeviceArray, bool]:
    """The codes, and whether threads must merge theirs into zeros."""
    if merge := shares_bytes(layout, format):
        arrays.codes.fill(0)
    return arrays.codes, merge


def _with_type(values: DeviceArray) -> tuple[DeviceArray, int]:
    return values, _TYPE_NUMBERS[values.dtype]


def _zeros(allocate: Allocate, count: int, dtype: type) -> DeviceArray:
    array = allocate(count, dtype)
    array.fill(0)
    return array
