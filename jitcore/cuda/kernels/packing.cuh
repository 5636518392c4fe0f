// Moving a thread's codes between memory and registers, packed as ONNX packs them.
#pragma once
#include "tiles.cuh"

template <int BYTES> struct Unsigned { using type = typename Word<BYTES>::type; };
template <> struct Unsigned<8> { using type = u64; };

using Codes = u32[WIDTH];

// The codes of one vector, low bits first.
template <int BITS>
struct Packing {
    using Bits = typename Unsigned<WIDTH * BITS / 8>::type;
    static constexpr int PER_BYTE = 8 / BITS;
    static constexpr u32 MASK = (1u << BITS) - 1;

    static DEVICE u32 get(Bits word, int i) { return u32(word >> (i * BITS)) & MASK; }
    static DEVICE Bits placed(u32 code, int i) { return Bits(Bits(code & MASK) << (i * BITS)); }

    // Places that the thread does not hold read as anything.
    static DEVICE void read(const u8* codes, const Tile& tile, Bits (&words)[VECTORS]) {
        UNROLLED(v, VECTORS) words[v] = 0;
        if (tile.whole) {
            UNROLLED(v, VECTORS) {
                const u8* address = codes + byte_of(tile.index(v));
                if (v < tile.count) words[v] = *reinterpret_cast<const Bits*>(address);
            }
            return;
        }
        UNROLLED(v, VECTORS) {
            if (v >= tile.count) break;
            // The bytes that hold any of its codes, which may be one more than a vector fills.
            const u8* first = codes + byte_of(tile.index(v));
            const int lead_in = bit_of(tile.index(v), 8);
            const int begin = lead_in + tile.begin(v) * BITS, end = lead_in + tile.end(v) * BITS;
            u64 bytes = 0;
            UNROLLED(byte, int(sizeof(Bits)) + (WALK == COLUMNS && PER_BYTE > 1)) {
                if (8 * byte + 8 > begin && 8 * byte < end) bytes |= u64(first[byte]) << 8 * byte;
            }
            words[v] = Bits(bytes >> lead_in);
        }
    }

    // With `merge`, slabs or rows meet inside bytes. The codes then start as zeros, are padded to
    // whole words, and no word is written both plainly and atomically.
    static DEVICE void write(u8* codes, bool merge, const Tile& tile, int v, const Codes& vector) {
        Bits word = 0;
        UNROLLED(i, WIDTH) word |= placed(vector[i], i);
        const i64 index = tile.index(v);
        const int begin = tile.begin(v), end = tile.end(v);
        const bool full = tile.whole || (WALK == RUNS && end - begin == WIDTH);
        if (full && (sizeof(Bits) >= sizeof(u32) || !merge)) {
            *reinterpret_cast<Bits*>(codes + byte_of(index)) = word;
            return;
        }
        const u64 held = word & (~u64(0) << (begin * BITS)) & (~u64(0) >> (64 - end * BITS));
        if (PER_BYTE > 1 && merge) {
            u32* target = reinterpret_cast<u32*>(codes) + (byte_of(index) >> 2);
            const u64 moved = held << bit_of(index, 32);
            if (u32(moved)) atomicOr(target, u32(moved));
            if (moved >> 32) atomicOr(target + 1, u32(moved >> 32));
            return;
        }
        UNROLLED(byte, WIDTH / PER_BYTE) {
            if (!tile.holds(v, byte * PER_BYTE)) continue;
            codes[byte_of(index) + byte] = u8(held >> (8 * byte));
        }
    }

    static DEVICE i64 byte_of(i64 index) { return i64(u64(index) / PER_BYTE); }
    static DEVICE int bit_of(i64 index, int unit) { return int(index * BITS & (unit - 1)); }
};

template <>
struct Packing<16> {
    using Bits = Vector<u32, WIDTH / 2>;

    static DEVICE u32 get(const Bits& words, int i) { return words[i / 2] >> i % 2 * 16 & 0xffff; }

    static DEVICE void read(const u8* codes, const Tile& tile, Bits (&words)[VECTORS]) {
        const u16* source = reinterpret_cast<const u16*>(codes);
        UNROLLED(v, VECTORS) words[v] = {};
        if (tile.whole) {
            UNROLLED(v, VECTORS) {
                const u32* address = reinterpret_cast<const u32*>(source + tile.index(v));
                if (v < tile.count) words[v] = load<WIDTH / 2>(address);
            }
            return;
        }
        UNROLLED(v, VECTORS) {
            if (v >= tile.count) break;
            const u16* first = source + tile.index(v);
            UNROLLED(i, WIDTH) if (tile.holds(v, i)) words[v][i / 2] |= u32(first[i]) << i % 2 * 16;
        }
    }

    static DEVICE void write(u8* codes, bool, const Tile& tile, int v, const Codes& vector) {
        u16* target = reinterpret_cast<u16*>(codes) + tile.index(v);
        if (tile.whole) {
            Bits words;
            UNROLLED(i, WIDTH / 2) words[i] = (vector[2 * i] & 0xffff) | vector[2 * i + 1] << 16;
            store_whole(reinterpret_cast<u32*>(target), words);
            return;
        }
        UNROLLED(i, WIDTH) if (tile.holds(v, i)) target[i] = u16(vector[i]);
    }
};
