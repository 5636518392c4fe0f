// The twins of `fit` and `search` in formats/reference.py, for one group.
// The constants of the search are defined by the launch, from formats/search.py.
#pragma once
#include "parameters.cuh"

DEVICE bool overflows(float value) { return __float_as_uint(value) == INFINITY_BITS; }

// The neighbour of a float that is not negative.
DEVICE float next_float(float value, int places) {
    return __uint_as_float(__float_as_uint(value) + places);
}

// Rare, and kept out of line so that it costs the common case no registers.
__device__ __noinline__ float extreme_scale(float above, float below, float span, float steps) {
    const float largest = fmaxf(above, below), smallest_normal = __uint_as_float(0x00800000u);
    float scale = span / steps;
    if (overflows(span)) {
        scale = above / steps + below / steps;
    } else if (scale < smallest_normal && scale * steps < span) {
        scale = next_float(scale, 1);
    }
    if (overflows(rintf(largest / scale) * scale)) scale = next_float(scale, -1);
    if (overflows(rintf(largest / scale) * scale)) {
        scale = next_float(largest / (rintf(largest / scale) - 1.0f), -1);
    }
    return scale;
}

// The scale that takes a byte, from the bits of a group's largest magnitude.
DEVICE float byte_scale(const Format& format, u32 largest) {
    const float highest = float(format.highest);
    if (format.scaling == E4M3_SCALES) {
        return storable(format, __uint_as_float(largest) / highest / format.tensor_scale);
    }
    const int exponent = int(largest >> 23) - int(__float_as_uint(highest) >> 23) + 127;
    return power_of_two(exponent > 0 ? exponent : 0);
}

// The minmax parameters as they are stored, from the bits of how far a group reaches above and
// below zero. A symmetric range has it all in `above`. Sets `failed` if either is not finite.
DEVICE Parameters fit(Format format, bool symmetric, u32 above_bits, u32 below_bits, u32* failed) {
    if (scaling_of(format) != FLOAT32_SCALES) {
        if (above_bits >= INFINITY_BITS) *failed = 1;
        return {byte_scale(format, above_bits), 0.0f};
    }
    const int middle = (format.lowest + format.highest + 1) >> 1;
    const float steps = float(format.highest - (symmetric ? middle : format.lowest));
    const float above = __uint_as_float(above_bits), below = __uint_as_float(below_bits);
    const float span = symmetric ? fmaxf(above, below) : above + below;
    float scale = 1.0f;
    if (span > 0x1p-100f && above + below < 0x1p100f) {  // no format's scale is extreme in here
        scale = span / steps;
    } else if (above_bits >= INFINITY_BITS || below_bits >= INFINITY_BITS) {
        *failed = 1;
    } else if (span != 0.0f) {
        scale = extreme_scale(above, below, span, steps);
    }
    if (symmetric) return {scale, float(middle)};
    return {scale, fminf(rintf(float(format.lowest) + below / scale), float(format.highest))};
}

// Trial 0 is minmax itself, and each later one moves the best ratio so far by its offset.
struct Trials {
    int count;
    float resolution;
    float offsets[16];
};

struct Search {
    i64 best;
    float minmax, ratio;

    DEVICE bool applies(const Format& format) const {
        const float base = widened(format, minmax);
        return base >= SMALLEST_SCALE && base <= LARGEST_SCALE;
    }

    // A unit of 0 makes every trial tie, so that minmax stays.
    DEVICE float unit(const Format& format, const Trials& trials) const {
        return applies(format) ? trials.resolution / widened(format, minmax) : 0.0f;
    }

    DEVICE float scale(const Format& format, const Trials& trials, int trial) const {
        const float stored = storable(format, minmax * (ratio + trials.offsets[trial]));
        return applies(format) ? widened(format, stored) : 1.0f;
    }

    DEVICE void keep_best(const Trials& trials, int trial, i64 error, i64 group_size) {
        if (trial == 0) {
            best = error - MARGIN_PER_ELEMENT * group_size - (error >> MARGIN_SHIFT);
        } else if (error < best) {
            best = error;
            ratio += trials.offsets[trial];
        }
    }

    DEVICE float result(const Format& format) const { return storable(format, minmax * ratio); }
};
