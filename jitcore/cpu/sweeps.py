"""Kernels over a range of elements. Each is an operation on vectors, in a walk over the layout."""

from typing import Any

from llvmlite import ir

from jitcore.cpu.codecs import CODECS, FloatCodec
from jitcore.cpu.compiler import KernelSource
from jitcore.cpu.floats import FLOATS
from jitcore.cpu.intrinsics import divide
from jitcore.cpu.job import FULL_PACE
from jitcore.cpu.packing import PackedCodes
from jitcore.cpu.simd import F32, I8, I32, I64, LANES, Pointer, Value
from jitcore.cpu.spans import Groups, Operation, Step, span_loop
from jitcore.formats import FORMATS, Format


def extremes(dtype: str, columns: bool, symmetric: bool) -> KernelSource:
    """Find each group's range, as the signed and the unsigned maximum of the floats' bits.

    The first is the highest positive value and the second the lowest negative one; NaN wins both.
    A symmetric range needs only the first, taken over magnitudes.
    """

    def magnitudes(groups: Groups) -> Step:
        high = groups.total("high", I32, "smax")

        def step(index: Value, count: Value | None) -> None:
            _prefetch(groups, dtype, index)
            high(_read(groups, dtype, index, count).view(I32) & 0x7FFFFFFF)

        return step

    def both_ends(groups: Groups) -> Step:
        high, low = groups.total("high", I32, "smax"), groups.total("low", I32, "umax")

        def step(index: Value, count: Value | None) -> None:
            _prefetch(groups, dtype, index)
            bits = _read(groups, dtype, index, count).view(I32)
            high(bits)
            low(bits)

        return step

    return _walk(magnitudes if symmetric else both_ends, columns)


def errors(dtype: str, columns: bool, format_name: str) -> KernelSource:
    """Sum each group's squared errors at its trial scale, in integers so that order is moot."""
    format = FORMATS[format_name]
    codec = CODECS[format.codec](format)

    def operation(groups: Groups) -> Step:
        scale, unit = groups.scratch("trial", F32), groups.scratch("unit", F32)
        zero, total = _zero_point(groups, format), groups.total("error", I64, "add")

        def step(index: Value, count: Value | None) -> None:
            x = _read(groups, dtype, index, count)
            error = (x - codec.nearest(x / scale, zero) * scale) * unit
            total((error * error).to(I32).to(I64))

        return step

    return _walk(operation, columns)


def encode(dtype: str, columns: bool, format_name: str, streaming: bool, mode: str) -> KernelSource:
    """Write codes. `mode` is "saturate", "overflow", or "fitted" for `Codec.encode_fitted`."""
    format = FORMATS[format_name]
    codec = CODECS[format.codec](format)

    def operation(groups: Groups) -> Step:
        scale, zero = _scale(groups, format), _zero_point(groups, format)
        codes = PackedCodes(groups.field("codes"), format.bits)

        def step(index: Value, count: Value | None) -> None:
            _prefetch(groups, dtype, index)
            x = _read(groups, dtype, index, count)
            if mode == "fitted":
                code = codec.encode_fitted(x, scale)
            else:
                code = codec.encode(x, scale, zero, saturate=mode == "saturate")
            codes.store(index, code, count, streaming)

        return step

    return _walk(operation, columns, format.codes_per_byte)


def decode(dtype: str, columns: bool, format_name: str, streaming: bool) -> KernelSource:
    format, output = FORMATS[format_name], FLOATS[dtype]
    codec = CODECS[format.codec](format)

    def operation(groups: Groups) -> Step:
        scale, zero = _scale(groups, format), _zero_point(groups, format)
        codes = PackedCodes(groups.field("codes"), format.bits)

        def step(index: Value, count: Value | None) -> None:
            y = output.narrow(codec.decode(codes.load(index, count), zero) * scale)
            Pointer(groups.field("values"), output.storage, index).store(y, count, streaming)

        return step

    return _walk(operation, columns, format.codes_per_byte)


def _read(groups: Groups, dtype: str, index: Value, count: Value | None) -> Value:
    source = FLOATS[dtype]
    return source.widen(Pointer(groups.field("values"), source.storage, index).load(count))


def _prefetch(groups: Groups, dtype: str, index: Value) -> None:
    paced = (index * groups.field("pace")) >> (FULL_PACE.bit_length() - 1)
    upcoming = paced + (groups.field("lead") + groups.field("ahead"))
    Pointer(groups.field("values"), FLOATS[dtype].storage, upcoming).prefetch()


def _scale(groups: Groups, format: Format) -> Value:
    """The twin of `scaling.widen`."""
    if format.scaling == "float32":
        return groups.parameter("scale", F32)
    code = groups.parameter("scale", I8).to(I32)
    if format.scaling == "e8m0":
        return (code << 23).at_least(1 << 22).view(F32)  # code 0 is a subnormal
    stored = FloatCodec(FORMATS[format.scale_dtype.name]).decode_finite(code)
    return stored * groups.field("tensor_scale").to(I32).splat().view(F32)


def _zero_point(groups: Groups, format: Format) -> Value:
    def read(stored: Value) -> Value:
        code = stored.to(I32) & (2**format.bits - 1)
        return CODECS[format.codec](format).decode(code, code.constant(F32, 0))

    return groups.optional_parameter("zero", ir.IntType(8 * format.dtype.itemsize), read)


def _walk(operation: Operation, columns: bool, codes_per_byte: int = 1) -> KernelSource:
    """The kernel for layouts whose `inner` is above 1 (`columns`), or else for the others."""
    span = span_loop(operation, not columns, codes_per_byte)
    whole_span = span_loop(operation, not columns, codes_per_byte, whole_vectors=True)

    def walk_runs(job: Any, start: int, stop: int) -> int:
        length, block, period = job.length, job.block, job.period
        row, along = divide(start, length)
        cut, into_block = divide(along, block)
        group = divide(row * job.blocks + cut, period)[1]
        row_end, block_end = start - along + length, start - into_block + block
        if into_block == 0 and block % LANES == 0 and divide(length, block)[1] == 0:
            # Equal blocks of whole vectors: for short ones, the bookkeeping below is half the cost.
            while block_end <= stop:
                whole_span(job, start, block_end, group)
                group = 0 if group + 1 == period else group + 1
                start, block_end = block_end, block_end + block
            row_end = block_end
        while start < stop:
            end = min(block_end, min(row_end, stop))
            span(job, start, end, group)
            if end == row_end:
                row_end += length
            group = 0 if group + 1 == period else group + 1
            start, block_end = end, end + block
        return 0

    def walk_columns(job: Any, start: int, stop: int) -> int:
        length, block, inner = job.length, job.block, job.inner
        row, column = divide(start, inner)
        outer, along = divide(row, length)
        cut, into_block = divide(along, block)
        group = (outer * job.blocks + cut) * inner
        while start < stop:
            end = min(start - column + inner, stop)
            span(job, start, end, group + column)
            start, column, along, into_block = end, 0, along + 1, into_block + 1
            if along == length or into_block == block:
                group, into_block = group + inner, 0
            if along == length:
                along = 0
        return 0

    return walk_columns if columns else walk_runs
