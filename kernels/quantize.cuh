// Quantises activations to int8 in groups of 32, eight values to a thread.
#pragma once

#include "common.cuh"

// Adding this float rounds to an integer, and leaves that in the low bits. The other way, an integer sum that starts
// from its bits reads as BIAS plus the sum, with no conversion, while that is below 2^22.
constexpr float BIAS = 12582912.0f;
constexpr int BIAS_BITS = 0x4b400000;

struct Eight {
    float values[8];
};

INLINE Eight load_eight(uint64_t row, uint32_t index) {
    if (row % 16 == 0) {
        const float4 low = __ldg(at<const float4>(row) + 2 * index),
                     high = __ldg(at<const float4>(row) + 2 * index + 1);
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    Eight eight;
#pragma unroll
    for (int i = 0; i < 8; ++i) eight.values[i] = __ldg(at<const float>(row) + 8 * index + i);
    return eight;
}

INLINE float add_squares(float sum, const Eight& x) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(x.values[i], x.values[i], sum);
    return sum;
}

// Multiplies by a norm's weight. The norm's own scale is applied later to the group scales or to the products,
// which leaves the codes the same.
INLINE void weigh(Eight& x, const Eight& factors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x.values[i] *= factors.values[i];
}

INLINE float rms_scale(float squares, uint32_t len, float eps) { return rsqrtf(squares / len + eps); }

// A group's scale, and the sum of its values as quantised. Both are f32, so neither overflows.
struct alignas(8) GroupScale {
    float scale, sum;
};

struct Quantized {
    uint2 codes;
    GroupScale group;
};

// LANES adjacent lanes hold a group. The whole warp must call it.
template <uint32_t LANES = 4> INLINE Quantized quantize_eight(const Eight& x) {
    // Compared as integers, a NaN is the greatest and so reaches the scale.
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = max(peak, __float_as_uint(x.values[i]) & 0x7fffffff);
    const float scale = __uint_as_float(reduce_lanes<LANES>(peak, Max())) * (1.0f / 127);
    const float inverse = scale < 1e-36f ? 0.0f : __fdividef(1.0f, scale);
    const auto pair = [&](int i) {
        return pick_bytes(__float_as_uint(fmaf(x.values[i], inverse, BIAS)),
                          __float_as_uint(fmaf(x.values[i + 1], inverse, BIAS)), 0x40);
    };
    const uint2 codes = {pick_bytes(pair(0), pair(2), 0x5410), pick_bytes(pair(4), pair(6), 0x5410)};
    const int sum = reduce_lanes<LANES>(dot_signed(codes.x, 0x01010101, dot_signed(codes.y, 0x01010101, 0)), Sum());
    return {codes, {scale, scale * sum}};
}
