// True division by a scale that many values share. The operator finds the reciprocal anew for each
// value and branches on each, which would leave 16-bit input limited by arithmetic.
//
// With the correctly rounded reciprocal, one correction by the exact remainder gives the correctly
// rounded quotient, as long as nothing overflows or underflows.
#pragma once
#include "common.cuh"

struct Divisor {
    float boost;  // a power of two for both operands, which brings the scale within 2^-60 to 2^60
    float scale;
    float reciprocal;
};

// For a positive, finite scale.
DEVICE Divisor divisor_of(float scale) {
    const float boost = scale < 0x1p-60f ? 0x1p90f : scale > 0x1p60f ? 0x1p-90f : 1.0f;
    return {boost, scale * boost, __frcp_rn(scale * boost)};
}

// `value / scale`, bit for bit where that is from 2^-40 to 2^40 in size. A quotient beyond those
// stays beyond them, NaN stays NaN, and zero may lose its sign.
DEVICE float divide(float value, const Divisor& divisor) {
    const float boosted = value * divisor.boost;
    const float estimate = boosted * divisor.reciprocal;
    const float remainder = fmaf(-estimate, divisor.scale, boosted);
    const float quotient = fmaf(remainder, divisor.reciprocal, estimate);
    return quotient == quotient ? quotient : estimate;  // an infinite estimate leaves no remainder
}
