// The parts of a large sum between cards, in half the bytes.
//
// A rounded row is its values as f16, divided by a power of two, and then that scale as f32. The row's peak becomes
// 512 or more, which leaves room for the greatest f32. A value 2^23 times smaller still has all its 11 bits.
#include "params/exchange.h"
#include "rows.cuh"

constexpr float ROUNDED_PEAK = 512.0f;

// A block rounds a row.
KERNEL void round_part(const RoundPartParams p) {
    const float4* values = at<const float4>(row_of(p.part, blockIdx.x, 0, 0));
    uint2* rounded = at<uint2>(row_of(p.out, blockIdx.x, 0, 0));
    float peak = 0.0f;
    for (uint32_t i = threadIdx.x; i < p.extent.len; i += blockDim.x) {
        const float4 four = __ldg(values + i);
        peak = fmaxf(peak, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
    }
    const float scale = power_of_two_below(reduce_block(peak, Max(), 0.0f)) / ROUNDED_PEAK, by = 1.0f / scale;
    for (uint32_t i = threadIdx.x; i < p.extent.len; i += blockDim.x) {
        const float4 four = __ldg(values + i);
        rounded[i] = {to_f16_pair(four.x * by, four.y * by), to_f16_pair(four.z * by, four.w * by)};
    }
    if (threadIdx.x == 0) rounded[p.extent.len] = {__float_as_uint(scale), 0};
}

// Every product is exact, so cards agree whether or not their compilers merge it with the addition.
KERNEL void sum_rounded(const SumRoundedParams p) {
    if (my_row() >= p.extent.rows) return;
    const uint64_t start = my_row() * p.part_stride;
    EACH_VALUE(i, p.extent.len) {
        float4 sum = {};
        for (uint32_t part = 0; part < p.part_count; ++part) {
            const uint2* row = at<const uint2>(p.parts[part] + start);
            const uint2 four = __ldg(row + i);
            const float scale = __uint_as_float(__ldg(row + p.extent.len).x);
            sum = {sum.x + from_f16(four.x) * scale, sum.y + from_high_f16(four.x) * scale,
                   sum.z + from_f16(four.y) * scale, sum.w + from_high_f16(four.y) * scale};
        }
#pragma unroll
        for (const Rows& addend : p.addends) {
            if (!addend.data) break;
            const float4 four = __ldg(at<const float4>(row_of(addend, my_row(), 0, 0)) + i);
            sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
        }
        at<float4>(row_of(p.out, my_row(), 0, 0))[i] = sum;
    }
}
