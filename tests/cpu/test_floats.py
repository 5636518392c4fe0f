import ml_dtypes
import numpy as np
import pytest

from jitcore.formats import FORMATS, reference
from jitcore.quant import QuantizedTensor, dequantize, quantize
from tests.quant.cases import assert_same_bits

pytestmark = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
PATTERNS = np.arange(2**16, dtype=np.uint16)


@np.errstate(all="ignore")
def test_every_value_widens_exactly(dtype):
    x = PATTERNS.view(dtype)
    magnitude = np.abs(x.astype(np.float32))
    # At twice the magnitude a value is a tie, and at one float less it is past the tie.
    for ulps in (0, -1):
        scale = ((2 * magnitude).view(np.int32) + ulps).view(np.float32)
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, np.float32(1))
        q = quantize(x[None], "uint4", axis=1, scale=scale, zero_point=8)
        assert_same_bits(q.codes()[0], reference.encode(x, scale, np.int32(8), FORMATS["uint4"]))


@np.errstate(all="ignore")
def test_narrowing_rounds_to_even(dtype):
    exact = PATTERNS[:0x8000].view(dtype).astype(np.float64)
    exact = exact[np.isfinite(exact)]
    above = np.append(exact[1:], 2 * exact[-1] - exact[-2])
    ties = ((exact + above) / 2).astype(np.float32)
    wanted = np.r_[exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), 3.4e38]
    wanted = np.r_[wanted, -wanted].astype(np.float32)
    ones = np.ones((2, wanted.size), ml_dtypes.uint4)
    restored = dequantize(QuantizedTensor.from_codes(ones, wanted, axis=1), dtype)
    assert_same_bits(restored[1], wanted.astype(dtype))
