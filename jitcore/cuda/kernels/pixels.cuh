// What both conversions of uint8 images share. OUTPUT is the result's float type.
#pragma once
#include "strided.cuh"

// The outermost axis, whose items may be separate arrays. Offsets and strides are in bytes.
struct Frames {
    i64 target_stride;
    i64 source_offsets[64];
};

// In the order of the result.
struct Channels {
    i32 count;
    float divisor;
    i64 target_stride;
    i64 source_offsets[64];
    float mean[64];
    float std[64];
};

DEVICE OUTPUT normalize(u8 byte, float divisor, float mean, float std) {
    return narrow<OUTPUT>((float(byte) / divisor - mean) / std);
}

DEVICE Place locate(const Frames& frames, const Axes& axes, u64 index) {
    Place place = locate(axes, index);
    place.source += frames.source_offsets[place.outer];
    place.target += frames.target_stride * i64(place.outer);
    return place;
}
