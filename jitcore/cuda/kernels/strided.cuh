// Finding the elements of arrays with any strides.
#pragma once
#include "common.cuh"

// Axes that a source and a target share, the innermost first. Strides are in bytes.
struct Axes {
    i32 count;
    u64 sizes[6];
    i64 source_strides[6];
    i64 target_strides[6];
};

struct Place {
    i64 source, target;
    u64 outer;  // how often the index has gone through all the axes
};

DEVICE Place locate(const Axes& axes, u64 index) {
    Place place = {0, 0, index};
#pragma unroll
    for (int axis = 0; axis < int(sizeof(axes.sizes) / sizeof(u64)); ++axis) {
        if (axis >= axes.count) break;
        const i64 position = place.outer % axes.sizes[axis];
        place.source += position * axes.source_strides[axis];
        place.target += position * axes.target_strides[axis];
        place.outer /= axes.sizes[axis];
    }
    return place;
}
