// Values from codes.
#include "given.cuh"
#include "packing.cuh"
#include "values.cuh"

template <int BITS>
DEVICE void read_decoded(const u8* codes, const Tile& tile, const Codec& codec,
                         const Parameters (&parameters)[GROUPS], Values& y) {
    typename Packing<BITS>::Bits words[VECTORS];
    Packing<BITS>::read(codes, tile, words);
    UNROLLED(v, VECTORS) UNROLLED(i, WIDTH) {
        const Parameters& own = parameters[group_of(v, i)];
        y[v][i] = codec.decode(Packing<BITS>::get(words[v], i), own.zero) * own.scale;
    }
}

KERNEL decode(void* __restrict__ values, int type, const u8* __restrict__ codes,
              const void* __restrict__ scales, const void* __restrict__ zeros, Format format,
              Tiling tiling) {
    const Codec codec{format};
    EACH_STEP(step) {
        const Tile tile(tiling, step);
        Parameters parameters[GROUPS];
        read_parameters(scales, zeros, tile, codec, parameters);
        Values y;
        if (has_width<16>(format)) {
            read_decoded<16>(codes, tile, codec, parameters, y);
        } else if (has_width<8>(format)) {
            read_decoded<8>(codes, tile, codec, parameters, y);
        } else if (has_width<2>(format)) {
            read_decoded<2>(codes, tile, codec, parameters, y);
        } else {
            read_decoded<4>(codes, tile, codec, parameters, y);
        }
        write_values(values, type, tile, y);
    }
}
