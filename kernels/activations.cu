// Rewrites f32 activations for the matmul kernels. Each row has a block, or for int8 and e4m3 several.
#include "formats/fp8.cuh"
#include "params/matmul.h"
#include "quantize.cuh"

#define ROW_KERNEL KERNEL __launch_bounds__(256)

INLINE uint64_t source_row(const ActivationParams& p) {
    const RowIndex index = row_index(blockIdx.x, p.extent.n1, p.extent.n2);
    return row_of(p.x, index.i1, index.i2, index.i3);
}

template <class T> INLINE T* result_row(uint64_t data, uint32_t len) {
    return at<T>(data) + static_cast<uint64_t>(blockIdx.x) * len;
}

// What a norm multiplies the row by, besides its weight. Every thread must call it.
INLINE float norm_scale(const ActivationParams& p, uint64_t x) {
    if (!p.norm_weight) return 1.0f;
    float squares = 0.0f;
    for (uint32_t i = threadIdx.x; i < p.extent.len / 8; i += blockDim.x)
        squares = add_squares(squares, load_eight(x, i));
    return rms_scale(reduce_block(squares, Sum(), 0.0f), p.extent.len, p.eps);
}

// Zeros past the row's end.
INLINE Eight weighed_eight(const ActivationParams& p, uint64_t x, uint32_t i) {
    if (i >= p.extent.len / 8) return {};
    Eight values = load_eight(x, i);
    if (p.norm_weight) weigh(values, load_eight(p.norm_weight, i));
    return values;
}

// int8 codes, with a GroupScale for every 32.
ROW_KERNEL void to_int8(const ActivationParams p) {
    const uint64_t x = source_row(p);
    const uint32_t eights = p.extent.len / 8;
    const float norm = norm_scale(p, x);
    for (uint32_t first = blockIdx.y * blockDim.x; first < eights; first += gridDim.y * blockDim.x) {
        const uint32_t i = first + threadIdx.x;
        const Quantized result = quantize_eight(weighed_eight(p, x, i));
        if (i >= eights) continue;
        result_row<uint2>(p.codes, eights)[i] = result.codes;
        if (i % 4 == 0)
            result_row<GroupScale>(p.scales, eights / 4)[i / 4] = {result.group.scale * norm, result.group.sum * norm};
    }
}

template <uint32_t LANES> INLINE void write_steps(const ActivationParams& p) {
    constexpr uint32_t STEP_LANES = STEP_LEN / 8;
    const uint64_t x = source_row(p);
    const bool is_padding = blockIdx.x >= p.extent.rows;
    const uint32_t steps = (p.extent.len + STEP_LEN - 1) / STEP_LEN;
    const float norm = is_padding ? 1.0f : norm_scale(p, x);
    for (uint32_t first = blockIdx.y * blockDim.x; first < steps * STEP_LANES; first += gridDim.y * blockDim.x) {
        const uint32_t i = first + threadIdx.x, step = i / STEP_LANES, lane = i % STEP_LANES;
        const Quantized result = quantize_eight<LANES>(is_padding ? Eight{} : weighed_eight(p, x, i));
        // A product is too great by BIAS, and by 128 for each weight, since those are unsigned.
        const float scale = result.group.scale * norm;
        float excess = fmaf(scale, BIAS, 128 * norm * result.group.sum);
        excess += __shfl_xor_sync(ALL_LANES, excess, LANES);
        if (step >= steps) continue;
        const uint64_t place = static_cast<uint64_t>(step) * gridDim.x + blockIdx.x;
        at<uint2>(p.codes)[place * STEP_LANES + lane] = result.codes;
        StepScales& scales = at<StepScales>(p.scales)[place];
        if (lane % LANES == 0) scales.scales[lane / LANES] = scale;
        if (lane % (2 * LANES) == 0) scales.corrections[lane / (2 * LANES)] = -excess;
    }
}

// For the fast kernels: the first step of every vector, then the second of every one, and so on. Zeros fill the last
// step, and the vectors past x's own.
ROW_KERNEL void to_int8_steps(const ActivationParams p) {
    if (p.span == 32) write_steps<4>(p);
    else write_steps<8>(p);
}

// f16, with a power-of-two scale for the row.
ROW_KERNEL void to_scaled_f16(const ActivationParams p) {
    const uint64_t x = source_row(p);
    const uint32_t eights = p.extent.len / 8;
    float peak = 0.0f;
    for (uint32_t i = threadIdx.x; i < eights; i += blockDim.x) {
        for (const float value : load_eight(x, i).values) peak = fmaxf(peak, fabsf(value));
    }
    // The peak goes near the top of f16's range, which keeps small values out of the subnormals.
    const float scale = power_of_two_below(reduce_block(peak, Max(), 0.0f)) * (1.0f / 16384), inverse = 1.0f / scale;
    if (threadIdx.x == 0) *result_row<float>(p.scales, 1) = scale;
    for (uint32_t i = threadIdx.x; i < eights; i += blockDim.x) {
        const Eight eight = load_eight(x, i);
        const auto pair = [&](int j) { return to_f16_pair(eight.values[j] * inverse, eight.values[j + 1] * inverse); };
        result_row<uint4>(p.codes, eights)[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
}

// Two rows of bf16 whose sum has 16 bits of each value, so that activations are never rounded to bf16.
ROW_KERNEL void to_bf16_pairs(const ActivationParams p) {
    const uint64_t x = source_row(p);
    const uint32_t eights = p.extent.len / 8;
    uint4* out = result_row<uint4>(p.codes, 2 * eights);
    for (uint32_t i = threadIdx.x; i < eights; i += blockDim.x) {
        const Eight eight = load_eight(x, i);
        uint32_t high[4] = {}, low[4] = {};
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const uint32_t leading = to_bf16(eight.values[j]);
            high[j / 2] |= leading << j % 2 * 16;
            low[j / 2] |= static_cast<uint32_t>(to_bf16(eight.values[j] - from_bf16(leading))) << j % 2 * 16;
        }
        out[i] = {high[0], high[1], high[2], high[3]};
        out[eights + i] = {low[0], low[1], low[2], low[3]};
    }
}

// e4m3 codes padded as packed weights are, with an f32 scale for every 128. A warp takes a block.
ROW_KERNEL void to_e4m3_blocks(const ActivationParams p) {
    const float* x = at<const float>(source_row(p));
    const uint32_t len = p.extent.len, blocks = (len + FP8_BLOCK_LEN - 1) / FP8_BLOCK_LEN;
    const uint32_t warps = blockDim.x / WARP, lane = threadIdx.x % WARP, words = packed_fp8_codes(len) / 4;
    for (uint32_t block = blockIdx.y * warps + threadIdx.x / WARP; block < blocks; block += gridDim.y * warps) {
        const uint32_t index = block * WARP + lane;
        float values[4];
        uint32_t peak = __float_as_uint(1e-4f);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            values[i] = 4 * index + i < len ? x[4 * index + i] : 0.0f;
            peak = max(peak, __float_as_uint(values[i]) & 0x7fffffff);
        }
        // The scale is final before any value is divided by it.
        float scale = __uint_as_float(reduce_lanes(peak, Max())) / E4M3_MAX;
        if (p.ue8m0 && scale == scale) scale = round_up_to_ue8m0(scale);
        uint32_t codes = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) codes |= to_e4m3(values[i] / scale) << 8 * i;
        if (index < words) result_row<uint32_t>(p.codes, words)[index] = codes;
        if (lane == 0) result_row<float>(p.scales, blocks)[block] = scale;
    }
}
