// Moving a thread's floats between memory and registers. The type is an argument, the same for all
// threads: it costs one branch for 32 elements, and one compilation serves every type.
#pragma once
#include "codecs.cuh"
#include "tiles.cuh"

using Values = float[VECTORS][WIDTH];

// In the order of FLOAT_TYPES in formats/table.py.
enum FloatType { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

// A GPU's conversions may drop the sign of NaN, which the codes of floats keep.
template <class T>
DEVICE float as_float(T x) {
    const float value = widen(x);
    if (!Codec::IS_FLOAT || sizeof(T) == sizeof(float)) return value;
    const auto halves = bit_cast<Vector<u16, sizeof(T) / 2>>(x);
    const u32 sign = u32(halves[sizeof(T) / 2 - 1]) << 16 & SIGN_BIT;
    return __uint_as_float((__float_as_uint(value) & ~SIGN_BIT) | sign);
}

template <class T>
DEVICE void read_as(const void* memory, const Tile& tile, Values& x) {
    const T* source = static_cast<const T*>(memory);
    if (!tile.whole) {
        UNROLLED(v, VECTORS) {
            const T* vector = source + tile.index(v);
            UNROLLED(i, WIDTH) x[v][i] = as_float(tile.holds(v, i) ? vector[i] : T{});
        }
        return;
    }
    // Every load is issued before any result is touched, which would wait for it.
    constexpr int WORDS = WIDTH * sizeof(T) / 4;
    Vector<u32, WORDS> words[VECTORS] = {};
    UNROLLED(v, VECTORS) {
        const u32* address = reinterpret_cast<const u32*>(source + tile.index(v));
        if (v < tile.count) words[v] = load<WORDS>(address);
    }
    UNROLLED(v, VECTORS) {
        const auto vector = bit_cast<Vector<T, WIDTH>>(words[v]);
        UNROLLED(i, WIDTH) x[v][i] = as_float(vector[i]);
    }
}

// Loading all float64 vectors at once would double the kernel's registers, for every type. A loop
// cannot index registers, so each iteration shifts the vectors down and fills the last.
template <>
DEVICE void read_as<float64>(const void* memory, const Tile& tile, Values& x) {
    UNROLLED(v, VECTORS) UNROLLED(i, WIDTH) x[v][i] = 0.0f;
#pragma unroll 1
    for (int turn = 0; turn < VECTORS; ++turn) {
        const float64* source = static_cast<const float64*>(memory) + tile.index(turn);
        Vector<float64, WIDTH> vector;
        if (tile.whole && turn < tile.count) {
            vector = load<WIDTH>(source);
        } else {
            UNROLLED(i, WIDTH) vector[i] = tile.holds(turn, i) ? source[i] : 0.0;
        }
        UNROLLED(i, WIDTH) {
            UNROLLED(v, VECTORS - 1) x[v][i] = x[v + 1][i];
            x[VECTORS - 1][i] = as_float(vector[i]);
        }
    }
}

// Places that hold no element read as zero, which changes neither a range nor an error.
DEVICE void read_values(const void* memory, int type, const Tile& tile, Values& x) {
    if (type == FLOAT32) return read_as<float32>(memory, tile, x);
    if (type == FLOAT16) return read_as<float16>(memory, tile, x);
    if (type == BFLOAT16) return read_as<bfloat16>(memory, tile, x);
    read_as<float64>(memory, tile, x);
}

template <class T>
DEVICE void write_as(void* memory, const Tile& tile, const Values& y) {
    T* target = static_cast<T*>(memory);
    if (!tile.whole) {
        UNROLLED(v, VECTORS) {
            T* vector = target + tile.index(v);
            UNROLLED(i, WIDTH) if (tile.holds(v, i)) vector[i] = narrow<T>(y[v][i]);
        }
        return;
    }
    UNROLLED(v, VECTORS) {
        Vector<T, WIDTH> vector;
        UNROLLED(i, WIDTH) vector[i] = narrow<T>(y[v][i]);
        if (v < tile.count) store_whole(target + tile.index(v), vector);
    }
}

DEVICE void write_values(void* memory, int type, const Tile& tile, const Values& y) {
    if (type == FLOAT32) return write_as<float32>(memory, tile, y);
    if (type == FLOAT16) return write_as<float16>(memory, tile, y);
    if (type == BFLOAT16) return write_as<bfloat16>(memory, tile, y);
    write_as<float64>(memory, tile, y);
}
