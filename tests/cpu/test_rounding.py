import numpy as np
import pytest

from jitcore.cpu.rounding import round_rows, search_scales
from tests.cpu.kit import eager_threads

pytestmark = pytest.mark.parametrize("threads", [1, 3])
WEIGHTS = np.random.default_rng(0).standard_normal((10, 601), np.float32)  # three strips
LIMITS = (-8, 7)


def test_each_row_passes_its_error_on(threads):
    feedback = np.random.default_rng(1).standard_normal((10, 10), np.float32) / 4
    scales, targets, errors = np.full_like(WEIGHTS, 0.3), WEIGHTS.copy(), WEIGHTS.copy()
    with eager_threads(threads):
        codes = round_rows(WEIGHTS, targets, scales, feedback, LIMITS)
    for row, weight in enumerate(WEIGHTS):
        expected = np.clip(np.rint(errors[row] / scales[row]), *LIMITS)
        np.testing.assert_array_equal(codes[row], expected)
        errors[row] = weight - expected * scales[row]
        errors[row + 1 :] += feedback[row, row + 1 :, None] * errors[row]
    np.testing.assert_array_equal(targets, errors)


def test_each_block_gets_the_ratio_with_the_least_weighted_error(threads):
    importance, ratios = np.arange(1, 11, dtype=np.float32), np.float32([1, 0.5, 2])
    scales = np.full((3, 601), 0.25, np.float32)
    with eager_threads(threads):
        search_scales(WEIGHTS, scales, importance, ratios, 4, LIMITS)

    def errors(steps):
        restored = np.clip(np.rint(WEIGHTS / steps), *LIMITS) * np.float64(steps)
        return np.add.reduceat(importance[:, None] * (WEIGHTS - restored) ** 2, [0, 4, 8])

    least = np.min([errors(0.25 * ratio) for ratio in ratios], axis=0)
    np.testing.assert_allclose(errors(scales.repeat(4, axis=0)[:10]), least, rtol=1e-5)
    assert set(scales.flat) == {0.125, 0.25, 0.5}
