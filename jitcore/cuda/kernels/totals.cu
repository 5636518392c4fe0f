// Sweeps for groups that no one team holds. Teams add to totals in memory, which start as zeros,
// and the kernels of groups.cu read those.
#include "steps.cuh"

KERNEL ranges(const void* __restrict__ values, int type, u32* aboves, u32* belows, int symmetric,
              Format format, Tiling tiling) {
    EACH_STEP(step) {
        const Tile tile(tiling, step);
        Values x;
        read_values(values, type, tile, x);
        u32 above[GROUPS], below[GROUPS];
        find_ranges(tiling, x, symmetric, above, below);
        UNROLLED(g, GROUPS) {
            if (!tile.leads || !tile.has_group(g)) continue;
            if (above[g]) atomicMax(aboves + tile.group(g), above[g]);
            if (below[g]) atomicMax(belows + tile.group(g), below[g]);
        }
    }
}

KERNEL errors(const void* __restrict__ values, int type, const Search* __restrict__ searches,
              const void* __restrict__ zeros, int trial, u64* totals, Trials trials, Format format,
              Tiling tiling) {
    const Codec codec{format};
    EACH_STEP(step) {
        const Tile tile(tiling, step);
        Values x;
        read_values(values, type, tile, x);
        Parameters parameters[GROUPS];
        float unit[GROUPS];
        UNROLLED(g, GROUPS) {
            const bool real = tile.has_group(g);
            const Search search = real ? searches[tile.group(g)] : Search{0, 1.0f, 1.0f};
            const u32 stored = real ? load_zero(format, zeros, tile.group(g)) : 0;
            parameters[g] = {search.scale(format, trials, trial), decode_zero(codec, stored)};
            unit[g] = search.unit(format, trials);
        }
        u64 sums[GROUPS];
        find_errors(tiling, tile, x, codec, parameters, unit, sums);
        UNROLLED(g, GROUPS) {
            if (tile.leads && tile.has_group(g)) atomicAdd(totals + tile.group(g), sums[g]);
        }
    }
}
