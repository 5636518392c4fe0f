// The encoder and decoder of each kind of format: the twins of those in jitcore/cpu/codecs.py.
// CODEC names one. Values are in units of the scale, and a code is the low bits of a word.
#pragma once
#include "common.cuh"

struct Format {
    int bits;
    int lowest;
    int highest;
};

struct Parameters {
    float scale, zero;
};

struct integer_codec {
    // Floats this large are one apart: adding it rounds to even, and leaves the integer in the low
    // bits. Conversion instructions would do the same at a fraction of the rate.
    static constexpr float ROUNDER = 12582912.0f;
    static constexpr u32 ROUNDER_BITS = 0x4b400000u;
    Format format;

    DEVICE u32 encode(float value, float zero) const {
        return __float_as_uint(rounded(value == value ? value : 0.0f, zero));
    }

    // The value of a code whose other bits are clear.
    DEVICE float decode(u32 code, float zero) const {
        const u32 sign = -format.lowest;
        return __uint_as_float(code ^ (sign | ROUNDER_BITS)) - (ROUNDER + float(sign) + zero);
    }

    // What encoding and decoding a finite value gives.
    DEVICE float nearest(float value, float zero) const {
        return rounded(value, zero) - (zero + ROUNDER);
    }

    DEVICE float rounded(float value, float zero) const {
        const float code = value + ROUNDER + zero;
        return fminf(fmaxf(code, ROUNDER + float(format.lowest)), ROUNDER + float(format.highest));
    }
};

using Codec = CODEC;

// A zero point is stored as one byte, with its sign extended. A null pointer means code 0.
DEVICE float zero_point(const Codec& codec, u32 stored) {
    return codec.decode(stored & ((1u << codec.format.bits) - 1), 0.0f);
}

DEVICE void write_zero(u8* zeros, i64 group, float zero) {
    if (zeros) zeros[group] = u8(int(zero));
}
