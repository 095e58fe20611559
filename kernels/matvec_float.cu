// The decode kernels for f32, f16, bf16 and packed FP8 weights. They keep the vectors in shared memory as f32. If
// those don't fit, `kept_bytes` is zero and they are read through the cache, which gives the same bits.
#include "last_block.cuh"
#include "matvec_decode.cuh"
#include "route.cuh"

INLINE float4* kept_vector(const MatmulParams& p, uint32_t c) {
    return reinterpret_cast<float4*>(shared_vectors) + c * strip_count(p) * STRIP_QUADS;
}

template <class Format, int VECTORS>
INLINE void dot_kept_or_global(const MatmulParams& p, const FloatRows& rows, const Columns& columns, const Team& team,
                               float (&sums)[VECTORS][2]) {
    if (!p.kept_bytes) return dot_global<Format>(p, rows, columns, team, sums);
    dot_kept<Format>(rows, [&](int c) { return kept_vector(p, c); }, team, sums);
}

// The blocks share the writing of the normed vectors, and the last to end routes a token with each of its warps.
// `scale` is what keep_vectors gave.
template <int VECTORS> INLINE void finish_router(const MatmulParams& p, float scale) {
#pragma unroll 1
    for (uint32_t c = 0; p.router.normed.data && c < VECTORS; ++c) {
        const float own_scale = __shfl_sync(ALL_LANES, scale, 2 * c);
        for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < p.len; i += gridDim.x * blockDim.x) {
            const float value = at<const float>(row_of(p.x, c, 0, 0))[i] * own_scale;
            at<float>(row_of(p.router.normed, c, 0, 0))[i] = value * at<const float>(p.norm_weight)[i];
        }
    }
    if (!is_last_block(p.router.counters, 0, gridDim.x)) return;
    if (const uint32_t warp = threadIdx.x / WARP; warp < VECTORS) route_token(p.router.route, {warp});
}

template <int VECTORS> INLINE void matvec_float(const MatmulParams& p) {
    const Columns columns = my_columns<VECTORS>(p);
    const auto keep = [&](uint32_t s, int c, const Eight& eight) {
        if (p.kept_bytes) keep_floats(kept_vector(p, c), s, eight);
    };
    const float scale = p.kept_bytes || p.norm_weight ? keep_vectors<VECTORS>(p, columns, keep) : 1.0f;

    const auto dot = [&](uint32_t type, const uint64_t (&data)[2], const Team& team, float (&sums)[VECTORS][2]) {
        const FloatRows rows = {{data[0], data[1]}, p.len, type};
#define CASE(Format, name) \
    case TYPE_##Format: return dot_kept_or_global<Format>(p, rows, columns, team, sums);
        switch (type) {
            EACH_PLAIN_FLOAT(CASE)
        default: return dot_kept_or_global<FP8>(p, rows, columns, team, sums);
        }
#undef CASE
    };
    multiply_pairs<VECTORS, true>(p, {}, columns, scale, dot);
    if (p.router.counters) finish_router<VECTORS>(p, scale);
}

#define MATVEC_FLOAT(vectors)                                                                        \
    KERNEL __launch_bounds__(VECTORS_THREADS, 1) void matvec_float_##vectors(const MatmulParams p) { \
        matvec_float<vectors>(p);                                                                    \
    }
MATVEC_FLOAT(1)
MATVEC_FLOAT(2)
MATVEC_FLOAT(3)
MATVEC_FLOAT(4)
