// What every kernel needs: addresses, number formats and reductions.
#pragma once

#include "params/tensors.h"

#define KERNEL extern "C" __global__
#define INLINE __device__ __forceinline__

constexpr uint32_t WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

// Parameters hold addresses as integers. Hot loops say that they are global through __ldg and __ldcs:
// with __cvta_global_to_generic here, nvcc 13.0 never finishes compiling them.
template <class T> INLINE T* at(uint64_t address) { return reinterpret_cast<T*>(address); }

INLINE uint64_t row_of(const Rows& rows, uint32_t i1, uint32_t i2, uint32_t i3) {
    return rows.data + i1 * rows.stride[0] + i2 * rows.stride[1] + i3 * rows.stride[2];
}

// The place of a row along dimensions 1 to 3.
struct RowIndex {
    uint32_t i1, i2, i3;
};

INLINE RowIndex row_index(uint32_t row, uint32_t n1, uint32_t n2) {
    const uint32_t plane = row / n1;
    return {row % n1, plane % n2, plane / n2};
}

INLINE uint32_t word(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// The f16 in the low 16 bits.
INLINE float from_f16(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
}

// The f16 in the high 16 bits.
INLINE float from_high_f16(uint32_t bits) {
    float value;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}" : "=f"(value) : "r"(bits));
    return value;
}

INLINE uint16_t to_f16(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE uint32_t to_f16_pair(float low, float high) { return to_f16(low) | static_cast<uint32_t>(to_f16(high)) << 16; }

INLINE float from_bf16(uint32_t bits) { return __uint_as_float(bits << 16); }

// Rounds to nearest even, and keeps a NaN a NaN.
INLINE uint16_t to_bf16(float value) {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// `x` with bit `from` moved to bit `to`.
INLINE uint32_t move_bits(uint32_t x, int from, int to) { return to >= from ? x << (to - from) : x >> (from - to); }

// Four bytes chosen from the eight of `low` and `high` by the nibbles of `selector`. A nibble's top bit
// asks for the byte's sign in place of the byte.
INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

INLINE int signed_byte(uint32_t bytes, int index) { return pick_bytes(bytes, 0, 0x8880 + 0x1111 * index); }

INLINE int dot_signed(uint32_t a, uint32_t b, int sum) { return __dp4a(static_cast<int>(a), static_cast<int>(b), sum); }

// The bytes of `a` are unsigned, and those of `b` signed.
INLINE int dot_unsigned(uint32_t a, uint32_t b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

struct Sum {
    template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <class T> INLINE T operator()(T a, T b) const { return max(a, b); }
};

// Reduces over each run of LANES lanes. The whole warp must call it, and every lane gets the same bits.
template <uint32_t LANES = WARP, class T, class Op> INLINE T reduce_lanes(T value, Op op) {
#pragma unroll
    for (uint32_t step = 1; step < LANES; step *= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Reduces over a block of whole warps, in a fixed order. Every thread must call it.
template <class T, class Op> INLINE T reduce_block(T value, Op op, T identity) {
    __shared__ T partial[WARP];
    value = reduce_lanes(value, op);
    if (blockDim.x == WARP) return value;
    const uint32_t lane = threadIdx.x % WARP;
    if (lane == 0) partial[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < blockDim.x / WARP ? partial[lane] : identity;
    __syncthreads();
    return reduce_lanes(value, op);
}

// One value of type f32, f16 or bf16.
INLINE float load_float(uint32_t type, uint64_t address) {
    if (type == TYPE_F32) return *at<const float>(address);
    const uint16_t bits = *at<const uint16_t>(address);
    return type == TYPE_F16 ? from_f16(bits) : from_bf16(bits);
}

INLINE void store_float(uint32_t type, uint64_t address, float value) {
    if (type == TYPE_F32) *at<float>(address) = value;
    else *at<uint16_t>(address) = type == TYPE_F16 ? to_f16(value) : to_bf16(value);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

INLINE float silu(float x) { return x * sigmoid(x); }

// The greatest power of two up to `peak`, kept far enough from the ends of f32's range to be divided by.
INLINE float power_of_two_below(float peak) {
    return __uint_as_float(__float_as_uint(fminf(fmaxf(peak, 1e-30f), 1e37f)) & 0x7f800000);
}
