// Codes from values, with the scales and zero points in memory.
#include "given.cuh"
#include "steps.cuh"

// ONNX adds the zero point of 4-bit floats, which is 0, and so turns a quotient of -0 into 0.
// A quotient is zero up to 2^-150, and these products are exact unless they overflow.
DEVICE void add_zero(Values& x, const Parameters (&parameters)[GROUPS]) {
    UNROLLED(v, VECTORS) UNROLLED(i, WIDTH) {
        const float scale = parameters[group_of(v, i)].scale;
        if (fabsf(x[v][i]) * 0x1p75f * 0x1p75f <= scale) x[v][i] = 0.0f;
    }
}

KERNEL encode(const void* __restrict__ values, int type, u8* __restrict__ codes, int merge,
              const void* __restrict__ scales, const void* __restrict__ zeros, Format format,
              Tiling tiling) {
    const Codec codec{format};
    EACH_STEP(step) {
        // Backwards: the kernel that found the scales has left the end of the input in the cache.
        const Tile tile(tiling, tiling.steps - 1 - step);
        Values x;
        read_values(values, type, tile, x);
        Parameters parameters[GROUPS];
        read_parameters(scales, zeros, tile, codec, parameters);
        if (Codec::IS_FLOAT && zeros && format.bits == 4) add_zero(x, parameters);
        write_codes(codes, merge, tile, x, codec, parameters);
    }
}
