// CUDA's built-in names, for g++. The threads of a block are fibers, which fibers.cpp runs.
#pragma once

struct Index { unsigned x, y, z; };
struct Exchanged { unsigned long long value; unsigned ballot; };

#pragma GCC visibility push(default)
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
// Waits for the block, and counts the threads whose vote is true.
int shim_barrier(bool vote);
// Waits for the lanes of `mask`. Gives the value of lane `from`, and which values are not zero.
Exchanged shim_exchange(unsigned mask, unsigned long long value, int from);
}
#pragma GCC visibility pop

#ifndef SHIM_FIBERS
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define memcpy __builtin_memcpy

constexpr int warpSize = 32;

#define SHIM_VECTORS(name, T)                                   \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };          \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };    \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }  \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SHIM_VECTORS(uchar, unsigned char)
SHIM_VECTORS(ushort, unsigned short)
SHIM_VECTORS(int, int)
SHIM_VECTORS(uint, unsigned)
SHIM_VECTORS(float, float)

// Barriers, shuffles and votes

inline void __syncthreads() { shim_barrier(false); }
inline int __syncthreads_count(int vote) { return shim_barrier(vote); }
inline int __syncthreads_or(int vote) { return shim_barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return shim_barrier(!vote) == 0; }
inline void __threadfence() {}
inline int shim_lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
inline void __syncwarp(unsigned mask = ~0u) { shim_exchange(mask, 0, shim_lane()); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return shim_exchange(mask, vote != 0, shim_lane()).ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = 32) {
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof(T));
    bits = shim_exchange(mask, bits, (shim_lane() & -width) | (from & (width - 1))).value;
    memcpy(&value, &bits, sizeof(T));
    return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    const int lane = shim_lane(), from = lane ^ flip;
    return __shfl_sync(mask, value, from <= (lane | (width - 1)) ? from : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32) {
    const unsigned lane = shim_lane() % width;
    return __shfl_sync(mask, value, lane + by < unsigned(width) ? lane + by : lane, width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
    const unsigned lane = shim_lane() % width;
    return __shfl_sync(mask, value, lane >= by ? lane - by : lane, width);
}

// Atomics. A fiber runs until it waits, so nothing comes between the read and the write.

template <class T> struct Exactly { using type = T; };
#define SHIM_ATOMIC(name, result) \
    template <class T>            \
    T name(T* at, typename Exactly<T>::type x) { const T old = *at; *at = result; return old; }
SHIM_ATOMIC(atomicAdd, old + x)
SHIM_ATOMIC(atomicMin, x < old ? x : old)
SHIM_ATOMIC(atomicMax, x > old ? x : old)
SHIM_ATOMIC(atomicAnd, old & x)
SHIM_ATOMIC(atomicOr, old | x)
SHIM_ATOMIC(atomicExch, x)

template <class T>
T atomicCAS(T* at, typename Exactly<T>::type expected, typename Exactly<T>::type x) {
    return atomicExch(at, *at == expected ? x : *at);
}

// Arithmetic

template <class T> T __ldg(const T* at) { return *at; }
template <class A, class B> auto min(A a, B b) { return b < a ? +b : +a; }
template <class A, class B> auto max(A a, B b) { return b > a ? +b : +a; }
template <class T> T abs(T x) { return x < 0 ? -x : x; }

// As on a GPU, a number wins over NaN, and -0 is less than +0.
inline float fminf(float a, float b) {
    return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a;
}
inline float fmaxf(float a, float b) {
    return a != a || b > a || (a == b && __builtin_signbit(a)) ? b : a;
}
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float rintf(float x) { return __builtin_rintf(x); }
inline float truncf(float x) { return __builtin_truncf(x); }
inline float floorf(float x) { return __builtin_floorf(x); }
inline float copysignf(float x, float sign) { return __builtin_copysignf(x, sign); }
inline float nextafterf(float x, float to) { return __builtin_nextafterf(x, to); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

// A GPU saturates these, and turns NaN into 0.
inline int __float2int_rz(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(x, -0x1p31f));
}
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

// A GPU may turn every NaN into the same one.
inline float half_to_float(unsigned short bits) {
    const float x = __builtin_bit_cast(_Float16, bits);
    return x == x ? x : __uint_as_float(0x7fffffff);
}
inline unsigned short float_to_half(float x) {
    return __builtin_bit_cast(unsigned short, _Float16(x));
}

// What Python calls for each kernel

template <class... Parameters>
void shim_call(void (*kernel)(Parameters...), void** arguments) {
    struct InOrder {  // braces, unlike a call, evaluate from left to right
        InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
    };
    InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}

template <class... Parameters>
int shim_sizes(void (*)(Parameters...), int* sizes) {
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

// A kernel's only static variables are its shared memory, so that is all of .bss.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

#define SHIM_PUBLIC extern "C" __attribute__((visibility("default")))
#define SHIM_EXPORT(name)                                                           \
    SHIM_PUBLIC void call_##name(void** arguments) { shim_call(name, arguments); }  \
    SHIM_PUBLIC int sizes_##name(int* sizes) { return shim_sizes(name, sizes); }
SHIM_PUBLIC void spoil_shared_memory() { __builtin_memset(__bss_start, 0x7b, _end - __bss_start); }
#endif
