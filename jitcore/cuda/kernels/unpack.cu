// Packed codes to one byte each, with the sign extended where `lowest` is negative.
#include "common.cuh"

KERNEL unpack(const u8* __restrict__ data, u8* __restrict__ codes, i64 count, int bits,
              int lowest) {
    const u32 mask = (1u << bits) - 1, sign = -lowest;
    for (i64 index = thread_index(); index < count; index += thread_count()) {
        const i64 bit = index * bits;
        codes[index] = u8((((data[bit >> 3] >> (bit & 7)) & mask) ^ sign) - sign);
    }
}
