// Loading the scales and zero points of a thread's groups.
#pragma once
#include "parameters.cuh"
#include "tiles.cuh"

// A group beyond the tensor's end gets placeholder parameters. Its results are never stored.
DEVICE void read_parameters(const void* scales, const void* zeros, const Tile& tile,
                            const Codec& codec, Parameters (&parameters)[GROUPS]) {
    u32 scale[GROUPS], zero[GROUPS];
    UNROLLED(g, GROUPS) {
        const bool real = tile.has_group(g);
        scale[g] = real ? load_scale(codec.format, scales, tile.group(g)) : __float_as_uint(1.0f);
        zero[g] = real ? load_zero(codec.format, zeros, tile.group(g)) : 0;
    }
    UNROLLED(g, GROUPS) {
        parameters[g] = {decode_scale(codec.format, scale[g]), decode_zero(codec, zero[g])};
    }
}
