// What every kernel uses. It needs no CUDA header, so NVRTC alone can compile it.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

// The launcher defines THREADS, and reads the parameters of each KERNEL from its declaration.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int WIDEST = 16;  // bytes that a thread can load or store at once

DEVICE i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }
DEVICE i64 thread_count() { return i64(gridDim.x) * THREADS; }

template <class To, class From>
DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// The float types, named as NumPy names them.
using float32 = float;
using float64 = double;
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };

#ifdef __CUDACC__  // the tests' host build defines these two itself
DEVICE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

DEVICE float widen(float32 x) { return x; }
DEVICE float widen(float64 x) { return float(x); }
DEVICE float widen(float16 x) { return half_to_float(x.bits); }
DEVICE float widen(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }

// The nearest T, ties to even.
template <class T>
DEVICE T narrow(float x) { return x; }

template <>
DEVICE float16 narrow<float16>(float x) { return {float_to_half(x)}; }

template <>
DEVICE bfloat16 narrow<bfloat16>(float x) {
    const u32 bits = __float_as_uint(x);
    return {u16(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0)};
}

// N neighbours in memory. They stay in registers as long as every index is a constant.
template <class T, int N>
struct Vector {
    T items[N];
    DEVICE T& operator[](int index) { return items[index]; }
    DEVICE const T& operator[](int index) const { return items[index]; }
};

// The built-in type that moves this many bytes in one instruction, or else the widest.
template <int BYTES> struct Word { using type = uint4; };
template <> struct Word<1> { using type = u8; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };

// Wide loads and stores. The address must be a multiple of the vector's size, or of WIDEST.
template <int N, class T>
DEVICE Vector<T, N> load(const T* address) {
    using W = typename Word<N * sizeof(T)>::type;
    constexpr int COUNT = N * sizeof(T) / sizeof(W);
    Vector<W, COUNT> words;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) words[i] = reinterpret_cast<const W*>(address)[i];
    return bit_cast<Vector<T, N>>(words);
}

template <int N, class T>
DEVICE void store(T* address, Vector<T, N> values) {
    using W = typename Word<N * sizeof(T)>::type;
    constexpr int COUNT = N * sizeof(T) / sizeof(W);
    const auto words = bit_cast<Vector<W, COUNT>>(values);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) reinterpret_cast<W*>(address)[i] = words[i];
}

// A store that stays wide. The compiler may split a plain one, to share code between branches.
template <int N, class T>
DEVICE void store_whole(T* address, Vector<T, N> values) {
    using W = typename Word<sizeof(values)>::type;
    constexpr int COUNT = sizeof(values) / sizeof(W);
    const auto words = bit_cast<Vector<W, COUNT>>(values);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
#ifdef __CUDACC__
        __stwb(reinterpret_cast<W*>(address) + i, words[i]);
#else
        reinterpret_cast<W*>(address)[i] = words[i];
#endif
    }
}

// How far an address is past the last multiple of WIDEST.
DEVICE int misalignment(const void* address) { return int(u64(address) % WIDEST); }
