// Tensor-core and asynchronous-copy instructions, with stand-ins for the cards that lack them.
//
// In every product a warp multiplies 16 rows by 8 columns over 32 bytes. With g = lane / 4 and t = lane % 4:
//   a[0..3]  bytes 4t.. of rows g and g + 8, then bytes 16 + 4t.. of the same rows
//   b[0..1]  bytes 4t.. and 16 + 4t.. of column g
//   c[0..3]  row g at columns 2t and 2t + 1, then row g + 8 at the same columns
#pragma once

#include "formats/fp8.cuh"

INLINE uint32_t shared_address(const void* pointer) { return static_cast<uint32_t>(__cvta_generic_to_shared(pointer)); }

// Lanes 8i to 8i + 7 each point at a 16-byte row of matrix i. Lane l gets word l % 4 of row l / 4 of each.
INLINE void load_matrices(uint32_t (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void load_transposed(uint32_t (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The row and the 16-byte piece that a lane points at, for load_matrices to give `a`, or `b` for 16 columns.
INLINE uint32_t a_row() { return threadIdx.x % 16; }
INLINE uint32_t a_piece() { return threadIdx.x / 16 % 2; }
INLINE uint32_t b_row() { return threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8; }
INLINE uint32_t b_piece() { return threadIdx.x / 8 % 2; }

#define FLOAT_MMA(instruction)                                                                  \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    FLOAT_MMA("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32");
#else
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
#endif
}

#if __CUDA_ARCH__ >= 800
INLINE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    FLOAT_MMA("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32");
}
#endif

#define INT8_MMA(shape, ...)                                                                                \
    if constexpr (IS_SIGNED) asm volatile("mma.sync.aligned." shape ".row.col.s32.s8.s8.s32 " __VA_ARGS__); \
    else asm volatile("mma.sync.aligned." shape ".row.col.s32.u8.s8.s32 " __VA_ARGS__)

// Over 16 bytes only: a[0..1] and b[0], or a[2..3] and b[1]. The bytes of `b` are always signed.
template <bool IS_SIGNED> INLINE void mma_half_int8(int (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#if __CUDA_ARCH__ >= 800
    INT8_MMA("m16n8k16", "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};" : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]),
             "=r"(c[3]) : "r"(a0), "r"(a1), "r"(b), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
#else
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        INT8_MMA("m8n8k16", "{%0, %1}, {%2}, {%3}, {%4, %5};" : "=r"(c[i]), "=r"(c[i + 1]) : "r"(i == 0 ? a0 : a1),
                 "r"(b), "r"(c[i]), "r"(c[i + 1]));
    }
#endif
}

template <bool IS_SIGNED> INLINE void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    INT8_MMA("m16n8k32", "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" : "=r"(c[0]), "=r"(c[1]),
             "=r"(c[2]), "=r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(c[0]),
             "r"(c[1]), "r"(c[2]), "r"(c[3]));
#else
    mma_half_int8<IS_SIGNED>(c, a[0], a[1], b0);
    mma_half_int8<IS_SIGNED>(c, a[2], a[3], b1);
#endif
}

// The true product is what mma_e4m3 gives times this.
constexpr float E4M3_MMA_SCALE = E4M3_OVER_F16 * E4M3_OVER_F16;

INLINE void mma_e4m3(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
    FLOAT_MMA("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32");
#else
    // Widening reorders the codes, but alike on both sides.
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
        const auto wide = [&](uint32_t codes) { return e4m3_as_f16_pair(codes, pair); };
        mma_f16(c, {wide(a[0]), wide(a[1]), wide(a[2]), wide(a[3])}, wide(b0), wide(b1));
    }
#endif
}

// Starts copying 16 aligned bytes to shared memory. They arrive by the end_copies() and wait_for_copies() after it.
INLINE void copy_async(uint4* to, uint64_t from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
    *to = __ldg(at<const uint4>(from));
#endif
}

INLINE void copy_async(float* to, uint64_t from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
    *to = __ldg(at<const float>(from));
#endif
}

INLINE void end_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, all but the latest PENDING groups.
template <int PENDING> INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
