// What the decode kernels, for exactly one, two, three or four vectors, have in common.
//
// A block stays on its multiprocessor for the whole launch. It first normalises the vectors into shared memory,
// which costs less than a kernel of its own would, and then streams rows past them. A kernel holds a loop for each
// format, and a warp picks one for each pair of rows, so matrices of different types share a launch.
#pragma once

#include "dot_float.cuh"
#include "quantize.cuh"

static_assert(STRIP_LEN == 8 * WARP);

// The vectors, and after their `kept_bytes` a sum of squares for each strip and vector.
extern __shared__ uint4 shared_vectors[];

INLINE uint32_t strip_count(const MatmulParams& p) { return (p.len + STRIP_LEN - 1) / STRIP_LEN; }

// Vector c in global memory. A block with too few columns repeats its last.
INLINE uint64_t vector_row(const MatmulParams& p, const Columns& columns, uint32_t c) {
    return p.x.data + (columns.first + min(c, columns.count - 1)) * p.x.stride[0];
}

// Has a warp call keep(s, c, values) for strip s of each vector c, times the norm's weight and padded with zeros.
// Returns what the norm multiplies the products of lane_column() by. The squares are summed strip by strip, so
// their order doesn't depend on the size of the block.
template <int VECTORS, class Keep> INLINE float keep_vectors(const MatmulParams& p, const Columns& columns, Keep keep) {
    const uint32_t count = strip_count(p), lane = threadIdx.x % WARP;
    auto* strip_squares = reinterpret_cast<float(*)[VECTORS]>(shared_vectors + p.kept_bytes / sizeof(uint4));
#pragma unroll 1
    for (uint32_t s = threadIdx.x / WARP; s < count; s += blockDim.x / WARP) {
        const uint32_t i = s * WARP + lane;
        Eight values[VECTORS] = {}, factors = {};
        if (i < p.len / 8) {
#pragma unroll
            for (int c = 0; c < VECTORS; ++c) values[c] = load_eight(vector_row(p, columns, c), i);
            if (p.norm_weight) factors = load_eight(p.norm_weight, i);
        }
        if (p.norm_weight) {
#pragma unroll
            for (int c = 0; c < VECTORS; ++c) {
                const float squares = reduce_lanes(add_squares(0.0f, values[c]), Sum());
                if (lane == 0) strip_squares[s][c] = squares;
                weigh(values[c], factors);
            }
        }
#pragma unroll
        for (int c = 0; c < VECTORS; ++c) keep(s, c, values[c]);
    }
    __syncthreads();
    if (!p.norm_weight) return 1.0f;
    // Each vector's squares are reduced as if they were both rows of a pair.
    float squares[VECTORS][2] = {};
#pragma unroll 1
    for (uint32_t s = lane; s < count; s += WARP) {
#pragma unroll
        for (int c = 0; c < VECTORS; ++c) squares[c][1] = squares[c][0] += strip_squares[s][c];
    }
    return rms_scale(reduce_team<VECTORS>(squares, {lane, WARP}), p.len, p.eps);
}

// A vector that is kept as f32 has a gap after every eight float4, so that eight lanes read different banks whether
// their reads are 1, 2 or 4 float4 apart. With 4, they read numbers 0, 4, 9, 13, 18, 22, 27 and 31.
constexpr uint32_t STRIP_QUADS = STRIP_LEN / 4 + STRIP_LEN / 4 / 8;
static_assert(FLOAT_STRIP_BYTES == STRIP_QUADS * sizeof(float4));

INLINE float4* kept_quad(float4* vector, uint32_t quad) { return vector + (quad + quad / 8); }

// Keeps this lane's part of strip `s`.
INLINE void keep_floats(float4* vector, uint32_t s, const Eight& eight) {
    float4* quads = kept_quad(vector, 2 * (s * WARP + threadIdx.x % WARP));
    const float* v = eight.values;
    quads[0] = {v[0], v[1], v[2], v[3]};
    quads[1] = {v[4], v[5], v[6], v[7]};
}

// Multiplies float rows by the vectors that were kept at vector(c).
template <class Format, int VECTORS, class Vector>
INLINE void dot_kept(const FloatRows& rows, Vector vector, const Team& team, float (&sums)[VECTORS][2]) {
    // As many pieces in flight as there are registers for.
    constexpr int COUNT = Format::LEN == 4 || (Format::LEN == 8 && VECTORS == 1) ? 4 : 2;
    const auto read = [&](int c, uint32_t quad, int j) { return kept_quad(vector(c), quad)[j]; };
    dot_floats<Format, COUNT>(rows, VECTORS, read, team, sums);
}

// Multiplies float rows by the vectors in global memory, to the same bits as by what keep_vectors gives. It takes
// 16 values of one vector at a time, for which there are registers.
template <class Format, int VECTORS>
INLINE void dot_global(const MatmulParams& p, const FloatRows& rows, const Columns& columns, const Team& team,
                       float (&sums)[VECTORS][2]) {
    const auto read = [&](int c, uint32_t quad, int j) -> float4 {
        const float4 x = __ldg(at<const float4>(vector_row(p, columns, c)) + quad + j);
        const float4 factors =
            p.norm_weight ? __ldg(at<const float4>(p.norm_weight) + quad + j) : float4{1.0f, 1.0f, 1.0f, 1.0f};
        return {x.x * factors.x, x.y * factors.y, x.z * factors.z, x.w * factors.w};
    };
    dot_floats<Format, 16 / Format::LEN>(rows, columns.count, read, team, sums);
}
