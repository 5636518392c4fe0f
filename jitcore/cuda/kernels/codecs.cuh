// The encoder and decoder of each kind of format: the twins of those in formats/reference.py.
// CODEC names one. Values are in units of the scale, and a code is the low bits of a word.
//
//   encode   the code of `value`, which is `x` over its scale; `x` still has the sign of 0 and NaN
//   decode   the value of a code whose other bits are clear
//   nearest  what encoding, with saturation, and decoding a finite value gives
//   WIDTHS   the numbers of bits that its formats have, joined by `|`
#pragma once
#include "floats.cuh"

struct integer_codec {
    static constexpr int WIDTHS = 2 | 4 | 8 | 16;
    static constexpr bool IS_FLOAT = false;
    // Floats this large are one apart: adding it rounds to even, and leaves the integer in the low
    // bits. Conversion instructions would do the same at a fraction of the rate.
    static constexpr float ROUNDER = 12582912.0f;
    static constexpr u32 ROUNDER_BITS = 0x4b400000u;
    Format format;

    DEVICE u32 encode(float, float value, float zero) const {
        return __float_as_uint(rounded(value == value ? value : 0.0f, zero));
    }

    DEVICE float decode(u32 code, float zero) const {
        const u32 sign = -format.lowest;
        return __uint_as_float(code ^ (sign | ROUNDER_BITS)) - (ROUNDER + float(sign) + zero);
    }

    DEVICE float nearest(float value, float zero) const {
        return rounded(value, zero) - (zero + ROUNDER);
    }

    DEVICE float rounded(float value, float zero) const {
        const float code = value + ROUNDER + zero;
        return fminf(fmaxf(code, ROUNDER + float(format.lowest)), ROUNDER + float(format.highest));
    }
};

struct float_codec {
    static constexpr int WIDTHS = 4 | 8;
    static constexpr bool IS_FLOAT = true;
    Format format;

    // The code after the highest is what overflow gives in every format: infinity, or else NaN.
    DEVICE u32 encode(float x, float value, float) const {
        // Without a NaN, it becomes the highest value. The spare bit tells the two apart.
        const u32 nan = format.nan_code == NO_CODE ? format.highest_code | 0x100 : format.nan_code;
        const u32 signless = nan == sign_bit() ? 0 : format.nan_code == NO_CODE ? nan : NO_CODE;
        const u32 rounded = magnitudes().encode(fminf(fabsf(value), format.ceiling));
        const u32 code = value == value ? rounded : nan;
        const u32 sign = __float_as_uint(x) >> (32 - format.bits) & sign_bit();
        return code | (code == signless ? 0 : sign);
    }

    DEVICE float decode(u32 code, float) const {
        const u32 magnitude = code & (sign_bit() - 1);
        u32 bits = __float_as_uint(magnitudes().decode(magnitude));
        if (magnitude > format.highest_code || code == format.nan_code) bits = NAN_BITS;
        if (magnitude == format.infinity_code) bits = INFINITY_BITS;
        return __uint_as_float(bits | (code << (32 - format.bits) & SIGN_BIT));
    }

    DEVICE float nearest(float value, float) const {
        return copysignf(magnitudes().nearest(fminf(fabsf(value), float(format.highest))), value);
    }

    DEVICE Magnitudes magnitudes() const { return {format.mantissa_bits, format.bias}; }
    DEVICE u32 sign_bit() const { return 1u << (format.bits - 1); }
};

#ifdef CODEBOOK
// Each fits in a cache line, so that a warp reads any mix of its entries at once.
__device__ __align__(64) const float CODE_VALUES[16] = {CODEBOOK};
__device__ __align__(64) const float CODE_THRESHOLDS[15] = {THRESHOLDS};

struct codebook_codec {
    static constexpr int WIDTHS = 4;
    static constexpr bool IS_FLOAT = false;
    Format format;

    DEVICE u32 encode(float, float value, float) const {
        return thresholds_below(value == value ? value : 0.0f);
    }

    DEVICE float decode(u32 code, float) const { return CODE_VALUES[code]; }
    DEVICE float nearest(float value, float) const { return CODE_VALUES[thresholds_below(value)]; }

    static DEVICE u32 thresholds_below(float value) {
        u32 count = 0;
#pragma unroll
        for (u32 step = 8; step; step /= 2) {
            count += value > CODE_THRESHOLDS[count + step - 1] ? step : 0;
        }
        return count;
    }
};
#endif

using Codec = CODEC;

// Whether codes have this many bits. The compiler drops the widths that the codec never has.
template <int BITS>
DEVICE bool has_width(const Format& format) {
    return Codec::WIDTHS == BITS || (Codec::WIDTHS & BITS && format.bits == BITS);
}
