// The twins of `fit` and `search` in formats/reference.py, for one group.
// The constants of the search are defined by the launch, from formats/search.py.
#pragma once
#include "codecs.cuh"

constexpr u32 INFINITY_BITS = 0x7f800000u;

DEVICE bool overflows(float value) { return __float_as_uint(value) == INFINITY_BITS; }

// The neighbour of a float that is not negative.
DEVICE float nudged(float value, int places) {
    return __uint_as_float(__float_as_uint(value) + places);
}

// Rare, and kept out of line so that it costs the common case no registers.
__device__ __noinline__ float extreme_scale(float above, float below, float span, float steps) {
    const float largest = fmaxf(above, below), smallest_normal = __uint_as_float(0x00800000u);
    float scale = span / steps;
    if (overflows(span)) {
        scale = above / steps + below / steps;
    } else if (scale < smallest_normal && scale * steps < span) {
        scale = nudged(scale, 1);
    }
    if (overflows(rintf(largest / scale) * scale)) scale = nudged(scale, -1);
    if (overflows(rintf(largest / scale) * scale)) {
        scale = nudged(largest / (rintf(largest / scale) - 1.0f), -1);
    }
    return scale;
}

// The minmax parameters, from the bits of how far a group reaches above and below zero.
// Sets `failed` if either is not finite.
DEVICE Parameters fit(Format format, bool symmetric, u32 above_bits, u32 below_bits, u32* failed) {
    const int middle = (format.lowest + format.highest + 1) >> 1;
    const float steps = float(format.highest - (symmetric ? middle : format.lowest));
    const float above = __uint_as_float(above_bits), below = __uint_as_float(below_bits);
    const float span = symmetric ? fmaxf(above, below) : above + below;
    float scale = 1.0f;
    if (span > SMALLEST_SCALE && above + below < LARGEST_SCALE) {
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
__device__ const float TRIAL_OFFSETS[] = {0.0f, OFFSETS};
constexpr int TRIALS = sizeof(TRIAL_OFFSETS) / sizeof(float);

struct Search {
    i64 best;
    float minmax, ratio;

    DEVICE bool applies() const { return minmax >= SMALLEST_SCALE && minmax <= LARGEST_SCALE; }

    // A unit of 0 makes every trial tie, so that minmax stays.
    DEVICE float unit() const { return applies() ? RESOLUTION / minmax : 0.0f; }

    DEVICE float scale(int trial) const {
        return applies() ? minmax * (ratio + TRIAL_OFFSETS[trial]) : 1.0f;
    }

    DEVICE void judge(int trial, i64 error, i64 group_size) {
        if (trial == 0) {
            best = error - MARGIN_PER_ELEMENT * group_size - (error >> MARGIN_SHIFT);
        } else if (error < best) {
            best = error;
            ratio += TRIAL_OFFSETS[trial];
        }
    }

    DEVICE float result() const { return minmax * ratio; }
};
