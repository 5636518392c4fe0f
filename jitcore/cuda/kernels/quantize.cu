// Quantizing in one pass, where a team holds whole groups in its registers.
#if SEARCH
#define REGISTERS 128  // arithmetic limits the search, not memory
#endif
#include "steps.cuh"

DEVICE void search_scales(const Tiling& tiling, const Tile& tile, const Values& x,
                          const Codec& codec, const Trials& trials,
                          Parameters (&parameters)[GROUPS]) {
    Search search[GROUPS];
    float unit[GROUPS];
    UNROLLED(g, GROUPS) {
        search[g] = {0, parameters[g].scale, 1.0f};
        unit[g] = search[g].unit(codec.format, trials);
    }
#pragma unroll 1
    for (int trial = 0; trial < trials.count; ++trial) {
        u64 errors[GROUPS];
        UNROLLED(g, GROUPS) parameters[g].scale = search[g].scale(codec.format, trials, trial);
        find_errors(tiling, tile, x, codec, parameters, unit, errors);
        UNROLLED(g, GROUPS) search[g].keep_best(trials, trial, errors[g], tiling.block);
    }
    UNROLLED(g, GROUPS) parameters[g].scale = search[g].result(codec.format);
}

KERNEL quantize(const void* __restrict__ values, int type, u8* __restrict__ codes, int merge,
                void* __restrict__ scales, void* __restrict__ zeros, int symmetric, u32* failed,
                Trials trials, Format format, Tiling tiling) {
    const Codec codec{format};
    EACH_STEP(step) {
        const Tile tile(tiling, step);
        Values x;
        read_values(values, type, tile, x);
        u32 above[GROUPS], below[GROUPS];
        find_ranges(tiling, x, symmetric, above, below);
        Parameters parameters[GROUPS];
        UNROLLED(g, GROUPS) parameters[g] = fit(format, symmetric, above[g], below[g], failed);
        if (SEARCH) search_scales(tiling, tile, x, codec, trials, parameters);
        UNROLLED(g, GROUPS) {
            if (!tile.leads || !tile.has_group(g)) continue;
            write_scale(format, scales, tile.group(g), parameters[g].scale);
            write_zero(format, zeros, tile.group(g), parameters[g].zero);
        }
        UNROLLED(g, GROUPS) parameters[g].scale = widened(format, parameters[g].scale);
        write_codes(codes, merge, tile, x, codec, parameters);
    }
}
