"""Compressing one shard in pieces that stay in the cache from reading to writing.

Every piece has its place in the output before it is read, so threads take pieces in any order.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jitcore.checkpoints.layouts import Layout, has_independent_rows
from jitcore.checkpoints.planning import Plan
from jitcore.compress.scheme import TensorReport, unfit_by_narrowing, unfit_by_range, value_range
from jitcore.cpu.launch import ELEMENTS_PER_THREAD
from jitcore.cpu.measuring import sums_of_squares
from jitcore.cpu.threads import get_num_threads, run_parallel
from jitcore.errors import InvalidValue
from jitcore.formats import Array
from jitcore.io.atomic import write_all
from jitcore.io.safetensors_file import SafetensorsFile, bytes_of, lay_out
from jitcore.io.writeback import Writeback

_PIECE_ELEMENTS = 2 * ELEMENTS_PER_THREAD - 1  # the most that a kernel does on one thread
_PIECE_BYTES = 2 << 20
_MOST_CODES_PER_BYTE = 4
_GLANCE_ELEMENTS = 1024


def compress_shard(
    source: SafetensorsFile,
    plans: Sequence[Plan],
    layout: Layout,
    output: Path,
    progress: Callable[[int], None],
) -> tuple[list[TensorReport], list[str]]:
    """Write `output` durably, and return the reports and its keys. `progress` gets bytes read.

    The header comes first and depends on which tensors are compressed. If the values of one turn
    out to be unfit, which is rare, the file is written once more.
    """
    plans = [_after_a_glance(source, plan, layout) for plan in plans]
    while True:
        keys, metadata = layout.index({plan.name: plan.parts for plan in plans})
        arrays = {
            keys[plan.name, role]: array
            for plan in plans
            for role, array in plan.parts.arrays.items()
        }
        head, offsets = lay_out(arrays, metadata)
        errors, done = [], 0
        with output.open("wb", buffering=0) as file:
            with Writeback(file.fileno()) as writeback:
                writer = _Writer(file, writeback)
                writer.write(0, head)
                for plan in plans:
                    places = {role: offsets[keys[plan.name, role]] for role in plan.parts.arrays}
                    convert = _copy if plan.scheme is None else _compress
                    errors.append(convert(source, plan, layout, writer, places))
                    progress(done := done + plan.spec.nbytes)
            outcomes = list(zip(plans, errors, strict=True))
            reasons = [_unfit(source, plan, layout, error) for plan, error in outcomes]
            if not any(reasons):
                os.fsync(file.fileno())
                return [plan.report(error) for plan, error in outcomes], list(arrays)
        plans = [p.left_alone(why) if why else p for p, why in zip(plans, reasons, strict=True)]


class _Writer:
    def __init__(self, file: IO[bytes], writeback: Writeback) -> None:
        self._file, self._writeback, self._lock = file, writeback, threading.Lock()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            write_all(self._file, data)
            self._writeback.add(len(data))


def _copy(
    source: SafetensorsFile, plan: Plan, layout: Layout, writer: _Writer, places: dict[str, int]
) -> float:
    def copy_piece(seat: int, piece: int) -> None:
        start = piece * _PIECE_BYTES
        data = source.read_bytes(plan.key, start, min(_PIECE_BYTES, plan.spec.nbytes - start))
        writer.write(places["array"] + start, data.data)

    run_parallel(copy_piece, -(-plan.spec.nbytes // _PIECE_BYTES), get_num_threads())
    return 0.0


def _compress(
    source: SafetensorsFile, plan: Plan, layout: Layout, writer: _Writer, places: dict[str, int]
) -> float:
    """Return the relative error, or NaN if the values cannot be encoded."""
    scheme, shape, size = plan.scheme, plan.spec.shape, plan.spec.size
    assert scheme is not None
    step, piece_shape = size, shape
    if has_independent_rows(scheme, len(shape)):
        unit = math.lcm(_MOST_CODES_PER_BYTE, math.prod(shape[1:]))  # whole rows, and whole bytes
        step, piece_shape = max(1, _PIECE_ELEMENTS // unit) * unit, (-1, *shape[1:])
    sums = np.full((-(-size // step), 2), np.nan)

    def compress_piece(seat: int, piece: int) -> None:
        start = piece * step
        rows = _read(source, plan, start, min(step, size - start)).reshape(piece_shape)
        try:
            arrays, recovered = layout.encode(rows, scheme)
        except InvalidValue:
            return
        sums[piece] = sums_of_squares(rows, recovered, piece=min(rows.size, _PIECE_ELEMENTS))
        for role, array in arrays.items():
            total = plan.parts.arrays[role].nbytes
            is_last = start + step >= size
            offset = total - array.nbytes if is_last else piece * array.nbytes
            writer.write(places[role] + offset, bytes_of(array))

    run_parallel(compress_piece, len(sums), get_num_threads())
    for role, final in plan.parts.arrays.items():
        if isinstance(final, np.ndarray):
            writer.write(places[role], bytes_of(final))
    signal, noise = map(float, sums.sum(axis=0))
    if signal == 0:
        return math.nan if layout.leaves_zeros_alone() else 0.0
    return math.sqrt(noise / signal)


def _read(source: SafetensorsFile, plan: Plan, start: int, count: int) -> Array:
    dtype = plan.spec.dtype
    return source.read_bytes(plan.key, start * dtype.itemsize, count * dtype.itemsize).view(dtype)


def _unfit_by_values(source: SafetensorsFile, plan: Plan, count: int) -> str | None:
    """Judge the first `count` elements."""
    ranges = np.array(
        [
            value_range(_read(source, plan, start, min(_PIECE_BYTES, count - start)))
            for start in range(0, count, _PIECE_BYTES)
        ]
    )
    return unfit_by_range(float(ranges.min()), float(ranges.max()))


def _after_a_glance(source: SafetensorsFile, plan: Plan, layout: Layout) -> Plan:
    """Masks and untrained adapters give themselves away at their start, which saves a rewrite."""
    if plan.scheme is None or not layout.leaves_zeros_alone():
        return plan
    unfit = functools.partial(_unfit_by_values, source, plan)
    reason = unfit(min(plan.spec.size, _GLANCE_ELEMENTS)) and unfit(plan.spec.size)
    return plan.left_alone(reason) if reason else plan


def _unfit(source: SafetensorsFile, plan: Plan, layout: Layout, error: float) -> str | None:
    if plan.scheme is None:
        return None
    # Only float64 can be beyond float32 and still have a finite error.
    suspect = not math.isfinite(error) or (plan.spec.dtype == np.float64 and error > 0.5)
    if suspect and (reason := _unfit_by_values(source, plan, plan.spec.size)):
        return reason
    if plan.scheme.granularity is None:
        return unfit_by_narrowing(np.empty(0, plan.spec.dtype), plan.scheme.format, error)
    loaded = layout.loaded_as(plan.spec.dtype)
    return None if math.isfinite(error) else f"would overflow {loaded.name}"
