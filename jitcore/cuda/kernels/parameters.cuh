// Loading the scales and zero points of a thread's groups.
#pragma once
#include "codecs.cuh"
#include "tiles.cuh"

DEVICE void read_parameters(const float* scales, const u8* zeros, const Tile& tile,
                            const Codec& codec, Parameters (&parameters)[GROUPS]) {
    u32 stored[GROUPS];  // decoded only once every load has been issued
    UNROLLED(g, GROUPS) {
        parameters[g].scale = tile.has_group(g) ? scales[tile.group(g)] : 1.0f;
        stored[g] = zeros && tile.has_group(g) ? zeros[tile.group(g)] : 0;
    }
    UNROLLED(g, GROUPS) parameters[g].zero = zero_point(codec, stored[g]);
}
