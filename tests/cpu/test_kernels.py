"""The decorator: what a kernel can take, and how it is split."""

import struct

import numpy as np
import pytest
from numpy import float32, int64

from jitcore.cpu import (
    Address,
    Elements,
    Function,
    Matrix,
    Record,
    Vector,
    emitter,
    helper,
    kernel,
    kernel_template,
)
from jitcore.cpu.intrinsics import array_at, invoke
from jitcore.cpu.simd import F32, LANES, Pointer, loop
from tests.cpu.kit import eager_threads, num_threads


@helper
def squared(x):
    return x * x


@kernel
def row_norms(start: int, stop: int, x: Matrix[float32], bias: float, out: Vector[float32]) -> None:
    for row in range(start, stop):
        total = float32(bias)
        for value in x[row]:
            total += squared(value)
        out[row] = total


@kernel
def mark(start: int, stop: int, ends: Vector[int64], visits: Vector[int64]) -> int:
    ends[start] = stop
    for index in range(start, stop):
        visits[index] += 1
    return 0


@kernel
def fail_at(start: int, stop: int, index: int, raises: bool) -> int:
    if start <= index < stop and raises:
        raise ValueError
    return 7 if start <= index < stop else 0


class Tally(Record):
    factor: float
    count: int
    values: Elements[float32]


@kernel
def add_to_tally(tally: Tally, index: int) -> None:
    tally.count += int(tally.factor * tally.values[index])


@kernel
def visit(function: Function, tallies: tuple[Tally, ...], indices: tuple[Address, ...]) -> int:
    for place in range(len(tallies)):
        invoke(function, tallies[place], array_at(indices[place], int64)[0])
    return len(indices)


@kernel_template
def multiply(factor: int):
    @emitter()
    def vectors(builder, start, stop, x):
        with loop(start, stop, LANES) as index:
            lanes = Pointer(x, F32, index)
            lanes.store(lanes.load(None) * factor)

    def multiply(start: int, stop: int, x: Vector[float32]) -> None:
        vectors(start, stop, x)

    return multiply


@pytest.mark.parametrize("threads", [1, 3])
def test_arrays_numbers_and_helpers(threads):
    x, out = np.arange(600, dtype=float32).reshape(200, 3), np.zeros(200, float32)
    with eager_threads(threads):
        assert row_norms.split(len(x), x, 0.5, out, work=x.size) == 0
    np.testing.assert_array_equal(out, 0.5 + (x * x).sum(axis=1))


def test_records_tuples_and_calls_between_kernels():
    tallies = tuple(Tally(factor=f, count=1, values=float32([2, 4, 6])) for f in (0.5, 10))
    assert visit(add_to_tally, tallies, (np.array([2]), np.array([0]))) == 2
    assert [tally.count for tally in tallies] == [4, 21]


def test_a_template_has_a_kernel_for_each_option():
    x = np.ones(4 * LANES, float32)
    multiply(2)(0, 2 * LANES, x)
    multiply(3)(LANES, 3 * LANES, x)
    assert x[::LANES].tolist() == [2, 6, 3, 1] and multiply(2) is multiply(2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 2)), "2-D array of float32, got float64"),
        (np.ones(2, float32), r"got float32 with shape \(2,\)"),
        (np.ones((2, 2), float32).T, r"strides \(4, 8\)"),
        ([[1.0]], "got list"),
    ],
)
def test_an_unfit_array_is_refused(x, message):
    with pytest.raises(TypeError, match=message):
        row_norms(0, 2, x, 0, np.zeros(2, float32))


def test_other_unfit_arguments_are_refused():
    with pytest.raises(TypeError, match=r"add_to_tally\(\) takes 2 positional arguments"):
        add_to_tally(Tally(), 0, 0)
    with pytest.raises(TypeError, match="takes a Tally, got int"):
        add_to_tally(0, 0)
    with pytest.raises(struct.error, match="not an integer"):
        add_to_tally(Tally(), 0.5)


def test_unfit_definitions_are_refused():
    def untyped(start: int, stop): ...
    def text(name: str): ...
    def mean(count: int) -> float: ...
    def closure(start: int):
        return text

    refused = {untyped: "for stop", text: "str", mean: "an integer", closure: "kernel_template"}
    for function, message in refused.items():
        with pytest.raises(TypeError, match=message):
            kernel(function)


@pytest.mark.parametrize(("count", "step"), [(0, 1), (1, 1), (1000, 1), (999, 64), (100, 3)])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_pieces_cover_the_range_once_and_start_on_its_steps(count, step, threads):
    ends, visits = np.zeros(count + 1, int64), np.zeros(count, int64)
    with eager_threads(threads):
        mark.split(count, ends, visits, work=count, step=step)
    assert (visits == 1).all() and not (np.flatnonzero(ends) % step).any()
    assert np.count_nonzero(ends) > 1 or count <= 100


def test_little_work_is_one_piece():
    ends, visits = np.zeros(1000, int64), np.zeros(1000, int64)
    with num_threads(4):
        mark.split(1000, ends, visits, work=1000)
    assert np.flatnonzero(ends).tolist() == [0]


def test_each_thread_has_its_own_last_argument():
    ends, visits = np.zeros(5000, int64), np.zeros((4, 5000), int64)
    with eager_threads(3):
        mark.split(5000, ends, work=5000, per_thread=list(visits))
    assert (visits.sum(axis=0) == 1).all() and not visits[3].any()


@pytest.mark.parametrize("threads", [1, 4])
def test_a_result_or_an_exception_of_any_piece_reaches_the_caller(threads):
    with eager_threads(threads):
        for index in (0, 500, 999):
            assert fail_at.split(1000, index, False, work=1000) == 7
            with pytest.raises(RuntimeError, match="fail_at raised"):
                fail_at.split(1000, index, True, work=1000)
