// Codes from values, with the scales and zero points in memory.
#include "parameters.cuh"
#include "steps.cuh"

KERNEL encode(const void* __restrict__ values, int type, u8* __restrict__ codes, int merge,
              const float* __restrict__ scales, const u8* __restrict__ zeros, Format format,
              Tiling tiling) {
    const Codec codec{format};
    EACH_STEP(step) {
        // From the end, which a sweep that has just found the scales has left in the cache.
        const Tile tile(tiling, tiling.steps - 1 - step);
        Values x;
        read_values(values, type, tile, x);
        Parameters parameters[GROUPS];
        read_parameters(scales, zeros, tile, codec, parameters);
        write_codes(codes, merge, tile, x, codec, parameters);
    }
}
