// Values from codes.
#include "given.cuh"
#include "packing.cuh"
#include "values.cuh"

template <int BITS>
DEVICE void read_codes(const u8* codes, const Tile& tile, Codes (&unpacked)[VECTORS]) {
    typename Packing<BITS>::Bits words[VECTORS];
    Packing<BITS>::read(codes, tile, words);
    UNROLLED(v, VECTORS) UNROLLED(i, WIDTH) unpacked[v][i] = Packing<BITS>::get(words[v], i);
}

KERNEL decode(void* __restrict__ values, int type, const u8* __restrict__ codes,
              const void* __restrict__ scales, const void* __restrict__ zeros, Format format,
              Tiling tiling) {
    const Codec codec{format};
    EACH_STEP(step) {
        const Tile tile(tiling, step);
        Parameters parameters[GROUPS];
        read_parameters(scales, zeros, tile, codec, parameters);
        Codes unpacked[VECTORS];
        if (has_width<16>(format)) {
            read_codes<16>(codes, tile, unpacked);
        } else if (has_width<8>(format)) {
            read_codes<8>(codes, tile, unpacked);
        } else if (has_width<2>(format)) {
            read_codes<2>(codes, tile, unpacked);
        } else {
            read_codes<4>(codes, tile, unpacked);
        }
        Values y;
        UNROLLED(v, VECTORS) UNROLLED(i, WIDTH) {
            const Parameters& own = parameters[group_of(v, i)];
            y[v][i] = codec.decode(unpacked[v][i], own.zero) * own.scale;
        }
        write_values(values, type, tile, y);
    }
}
