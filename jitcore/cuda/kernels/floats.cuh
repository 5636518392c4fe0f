// Small floats by ordinary arithmetic. The instructions that convert them need sm_89 or later, know
// only some of the formats, and always saturate.
#pragma once
#include "format.cuh"

// The positive values of a small float format, as if its exponent had no upper limit.
struct Magnitudes {
    int mantissa_bits, bias;

    // For a magnitude far below float32's largest: the nearest, ties to even.
    DEVICE float nearest(float magnitude) const {
        const float rounder = __uint_as_float(rounder_bits(magnitude));
        return magnitude + rounder - rounder;
    }

    // The code of the nearest. A mantissa that rounds up carries into the exponent.
    DEVICE u32 encode(float magnitude) const {
        const u32 rounder = rounder_bits(magnitude);
        const u32 steps = __float_as_uint(magnitude + __uint_as_float(rounder)) - rounder;
        return steps + ((rounder - rounder_bits(0.0f)) >> dropped_bits());
    }

    // In float32's place, a subnormal code is a subnormal too, so one product serves both kinds.
    DEVICE float decode(u32 code) const {
        return __uint_as_float(code << dropped_bits()) * __uint_as_float(u32(254 - bias) << 23);
    }

    // The power of two above which floats are as far apart as the codes are around `magnitude`.
    DEVICE u32 rounder_bits(float magnitude) const {
        const u32 power = __float_as_uint(magnitude) & INFINITY_BITS;
        const u32 smallest_normal = u32(128 - bias) << 23;
        return (power > smallest_normal ? power : smallest_normal) + (dropped_bits() << 23);
    }

    DEVICE u32 dropped_bits() const { return 23 - mantissa_bits; }
};
