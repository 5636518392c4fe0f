// Scales and zero points as they lie in memory. The twin of formats/scaling.py.
//
// A scale is a float32, or for some floats a byte. A zero point takes one byte, with its sign
// extended, or two where codes do. A null pointer to zero points means that they are 0.
#pragma once
#include "codecs.cuh"

DEVICE int scaling_of(const Format& format) {
    return Codec::IS_FLOAT ? format.scaling : FLOAT32_SCALES;
}

DEVICE Magnitudes e4m3() { return {3, 7}; }

// The nearest scale that the format can hold, for one that is a power of two where it must be.
DEVICE float storable(const Format& format, float scale) {
    if (scaling_of(format) != E4M3_SCALES) return scale;
    return e4m3().nearest(fminf(fmaxf(scale, SMALLEST_BLOCK_SCALE), LARGEST_BLOCK_SCALE));
}

// What codes are multiplied by, from a scale as it is stored.
DEVICE float widened(const Format& format, float scale) {
    return Codec::IS_FLOAT ? scale * format.tensor_scale : scale;
}

DEVICE float power_of_two(u32 e8m0) { return __uint_as_float(e8m0 ? e8m0 << 23 : 1u << 22); }

// Loading is apart from decoding, so that a thread can issue all its loads before it waits for one.
DEVICE u32 load_scale(const Format& format, const void* scales, i64 group) {
    if (scaling_of(format) == FLOAT32_SCALES) return static_cast<const u32*>(scales)[group];
    return static_cast<const u8*>(scales)[group];
}

DEVICE float decode_scale(const Format& format, u32 stored) {
    if (scaling_of(format) == FLOAT32_SCALES) return __uint_as_float(stored);
    const float nan = __uint_as_float(NAN_BITS);
    if (scaling_of(format) == E8M0_SCALES) return stored == 0xff ? nan : power_of_two(stored);
    const float magnitude = (stored & 0x7f) == 0x7f ? nan : e4m3().decode(stored & 0x7f);
    return widened(format, stored & 0x80 ? -magnitude : magnitude);
}

// For a scale that is storable.
DEVICE void write_scale(const Format& format, void* scales, i64 group, float scale) {
    if (scaling_of(format) == FLOAT32_SCALES) {
        static_cast<float*>(scales)[group] = scale;
        return;
    }
    const bool is_power = scaling_of(format) == E8M0_SCALES;
    const u32 code = is_power ? __float_as_uint(scale) >> 23 : e4m3().encode(scale);
    static_cast<u8*>(scales)[group] = u8(code);
}

DEVICE u32 load_zero(const Format& format, const void* zeros, i64 group) {
    if (!zeros) return 0;
    if (has_width<16>(format)) return static_cast<const u16*>(zeros)[group];
    return static_cast<const u8*>(zeros)[group];
}

DEVICE float decode_zero(const Codec& codec, u32 stored) {
    return codec.decode(stored & ((1u << codec.format.bits) - 1), 0.0f);
}

DEVICE void write_zero(const Format& format, void* zeros, i64 group, float zero) {
    if (!zeros) return;
    if (has_width<16>(format)) {
        static_cast<u16*>(zeros)[group] = u16(int(zero));
    } else {
        static_cast<u8*>(zeros)[group] = u8(int(zero));
    }
}
