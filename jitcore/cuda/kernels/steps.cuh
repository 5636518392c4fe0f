// The steps of quantizing, on the values that a thread holds.
#pragma once
#include "division.cuh"
#include "packing.cuh"
#include "scales.cuh"
#include "values.cuh"

// The bits of how far the team's part of each group reaches above and below zero. As integers they
// are ordered like the floats, and NaN is the largest. Symmetric ranges have it all in `above`.
DEVICE void find_ranges(const Tiling& tiling, const Values& x, bool symmetric, u32 (&above)[GROUPS],
                        u32 (&below)[GROUPS]) {
    const Maximum larger;
    int highest[GROUPS] = {};
    u32 lowest[GROUPS] = {};
    UNROLLED(v, VECTORS) UNROLLED(i, WIDTH) {
        const int g = group_of(v, i);
        const u32 bits = __float_as_uint(x[v][i]);
        highest[g] = int(bits) > highest[g] ? int(bits) : highest[g];
        lowest[g] = larger(lowest[g], bits);
    }
    UNROLLED(g, GROUPS) {
        const u32 depth = larger(lowest[g], SIGN_BIT) - SIGN_BIT;
        above[g] = symmetric ? larger(highest[g], depth) : highest[g];
        below[g] = symmetric ? 0 : depth;
    }
    combine_in_team(tiling, above, larger);
    if (!symmetric) combine_in_team(tiling, below, larger);
}

// The squared error of the team's part of each group, as an integer: exact in any order.
DEVICE void find_errors(const Tiling& tiling, const Tile& tile, const Values& x, const Codec& codec,
                        const Parameters (&trial)[GROUPS], const float (&unit)[GROUPS],
                        u64 (&errors)[GROUPS]) {
    Divisor divisors[GROUPS];
    UNROLLED(g, GROUPS) divisors[g] = divisor_of(trial[g].scale);
    UNROLLED(g, GROUPS) errors[g] = 0;
    UNROLLED(v, VECTORS) {
        if (v >= tile.count) break;
        UNROLLED(i, WIDTH) {
            const int g = group_of(v, i);
            const float steps = codec.nearest(divide(x[v][i], divisors[g]), trial[g].zero);
            const float error = (x[v][i] - steps * trial[g].scale) * unit[g];
            errors[g] += u32(int(error * error));
        }
    }
    combine_in_team(tiling, errors, Sum());
}

DEVICE void write_codes(u8* codes, bool merge, const Tile& tile, const Values& x,
                        const Codec& codec, const Parameters (&parameters)[GROUPS]) {
    Divisor divisors[GROUPS];
    UNROLLED(g, GROUPS) divisors[g] = divisor_of(parameters[g].scale);
    UNROLLED(v, VECTORS) {
        if (v >= tile.count) break;
        Codes vector;
        UNROLLED(i, WIDTH) {
            const int g = group_of(v, i);
            vector[i] = codec.encode(x[v][i], divide(x[v][i], divisors[g]), parameters[g].zero);
        }
        if (has_width<16>(codec.format)) {
            Packing<16>::write(codes, merge, tile, v, vector);
        } else if (has_width<8>(codec.format)) {
            Packing<8>::write(codes, merge, tile, v, vector);
        } else if (has_width<2>(codec.format)) {
            Packing<2>::write(codes, merge, tile, v, vector);
        } else {
            Packing<4>::write(codes, merge, tile, v, vector);
        }
    }
}
