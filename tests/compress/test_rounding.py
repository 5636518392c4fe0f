"""The one rounding, whichever way its weight lies and whatever is known of the inputs."""

import numpy as np
import pytest

import jitcore
from jitcore.compress.gptq import moments_from
from jitcore.compress.rounding import restore, round_tensor, rounding_error
from jitcore.compress.scheme import Scheme
from tests.graphs import relative_error
from tests.traps.kit import rand

FLOAT32 = np.dtype(np.float32)
WEIGHT = rand(70, 131)  # [channels, inputs]; no block and no byte divides a row

each_scheme = pytest.mark.parametrize(
    "scheme",
    [
        Scheme("int8", "tensor", None),
        Scheme("int8", "channel", None),
        Scheme("int4", "block", 32),
        Scheme("uint8", "channel", None),
        Scheme("nvfp4", "block", 16),
    ],
    ids=lambda scheme: f"{scheme.format}-{scheme.granularity}",
)


def inputs(rows, seed, mixing=0):
    return rand(rows, 20, seed=seed) @ rand(20, 131, seed=mixing) + rand(rows, 131, seed=seed) / 10


def moments_of(seen):
    return moments_from(seen.T @ seen, len(seen))


@each_scheme
@pytest.mark.parametrize("moments", [None, [moments_of(inputs(64, 1))]], ids=["plain", "gptq"])
def test_channels_may_be_rows_or_columns(scheme, moments):
    rows = round_tensor(WEIGHT, scheme, moments)
    columns = round_tensor(WEIGHT.T.copy(), scheme, moments, channel_axis=1)
    assert isinstance(rows, jitcore.QuantizedTensor)
    assert (rows.format, rows.block_size) == (scheme.format, scheme.block_size)
    restored = jitcore.dequantize(rows)
    np.testing.assert_array_equal(restored, jitcore.dequantize(columns).T)
    assert rounding_error(WEIGHT, rows) == pytest.approx(relative_error(WEIGHT, restored))


@each_scheme
def test_each_group_of_channels_gains_from_the_statistics_of_its_own_inputs(scheme):
    moments = [moments_of(inputs(64, 1, mixing)) for mixing in (3, 4)]
    plain, tuned = (restore(round_tensor(WEIGHT, scheme, m), FLOAT32) for m in (None, moments))
    for channels, mixing in ((slice(35), 3), (slice(35, None), 4)):
        new = inputs(500, 2, mixing)
        errors = [np.linalg.norm(new @ (got - WEIGHT)[channels].T) for got in (plain, tuned)]
        assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("moments", [None, [moments_from(np.arange(1.0, 132), 64)]])
def test_codes_are_the_nearest_for_scales_of_the_stored_type(dtype, moments):
    scheme = Scheme("int4", "block", 32)
    rounded = round_tensor(WEIGHT, scheme, moments, scale_dtype=np.dtype(dtype))
    stored = rounded.scale.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(stored, rounded.scale)
    nearest = np.rint(WEIGHT / stored.repeat(32, axis=1)[:, :131]).clip(-8, 7)
    np.testing.assert_array_equal(rounded.codes().astype(np.int8), nearest)


def test_a_format_without_scales_is_a_cast():
    rounded = round_tensor(WEIGHT, Scheme("float16", None, None))
    np.testing.assert_array_equal(rounded, WEIGHT.astype(np.float16), strict=True)
