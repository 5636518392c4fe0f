// Packed codes to one byte each, with the bit `sign` extended unless it is 0.
#include "common.cuh"

KERNEL unpack(const u8* __restrict__ data, u8* __restrict__ codes, i64 count, int bits, u32 sign) {
    const u32 mask = (1u << bits) - 1;
    for (i64 index = thread_index(); index < count; index += thread_count()) {
        const i64 bit = index * bits;
        codes[index] = u8((((data[bit >> 3] >> (bit & 7)) & mask) ^ sign) - sign);
    }
}
