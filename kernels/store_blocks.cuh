// Quantising into the block formats that a KV cache may have. A whole warp holds a block, with a value in each lane.
#pragma once

#include "formats/all.cuh"

// In place of what a cache can't hold, set_rows writes NaN. Attention would take an infinite key for a hidden one.
constexpr uint16_t NAN_F16 = 0x7e00;
constexpr float GREATEST_F16 = 65504.0f, INFINITE_IN_F16 = 65520.0f;

INLINE void store_value(uint32_t type, uint64_t address, float value, bool is_set_rows) {
    const bool overflows = type == TYPE_F16 && fabsf(value) >= INFINITE_IN_F16 && fabsf(value) < -minus_infinity();
    if (is_set_rows && overflows) *at<uint16_t>(address) = NAN_F16;
    else store_float(type, address, value);
}

// Writes value `index` of a row of q8_0, to ggml's very bytes.
INLINE void store_q8_0(uint64_t row, uint32_t index, float value, bool is_set_rows) {
    // Compared as integers, a NaN is the greatest and so reaches the scale.
    const float peak = __uint_as_float(reduce_lanes(__float_as_uint(value) & 0x7fffffff, Max())), scale = peak / 127.0f;
    const float inverse = scale < 1.17549435e-38f ? 0.0f : 1.0f / scale;
    const uint64_t block = row + static_cast<uint64_t>(index / WARP) * BYTES_Q8_0;
    if (index % WARP == 0) *at<uint16_t>(block) = is_set_rows && peak > 127 * GREATEST_F16 ? NAN_F16 : to_f16(scale);
    at<int8_t>(block + 2)[index % WARP] = __float2int_rz(roundf(__fmul_rn(value, inverse)));
}

// Zero where the divisor is too small to mean anything.
INLINE float over(float value, float divisor) { return fabsf(divisor) > 1e-30f ? __fdiv_rn(value, divisor) : 0.0f; }

INLINE float nearest_q4_0_level(float value) { return rintf(fminf(fmaxf(value, -8.0f), 7.0f)); }

// The search of src/dtype/quantize/symmetric.rs, with its roundings in its order, so that the bytes are the CPU's.
// Lanes 0 to 2 each put the greatest value at another place among the levels, round the block, and fit a scale to that.
INLINE float q4_0_scale(float value) {
    const float greatest = reduce_lanes(value, Max()), least = -reduce_lanes(-value, Max());
    const uint32_t lane = threadIdx.x % WARP;
    const float reach = lane == 0 ? -8.0f : lane == 1 ? -8.75f : -7.25f;
    const float inverse = __fmul_rn(reach, over(1.0f, greatest < fabsf(least) ? least : greatest));
    float level_value = 0.0f, level_level = 0.0f;
#pragma unroll 8
    for (uint32_t i = 0; i < WARP; ++i) {
        const float other = __shfl_sync(ALL_LANES, value, i), level = nearest_q4_0_level(__fmul_rn(other, inverse));
        level_value = __fadd_rn(level_value, __fmul_rn(level, other));
        level_level = fmaf(level, level, level_level);
    }
    // The gain is how much of the block's sum of squares the fit explains.
    const float scale = over(level_value, level_level), gain = __fmul_rn(scale, level_value);
    float best_scale = 0.0f, best_gain = minus_infinity();
#pragma unroll
    for (uint32_t i = 0; i < 3; ++i) {
        const float its_scale = __shfl_sync(ALL_LANES, scale, i), its_gain = __shfl_sync(ALL_LANES, gain, i);
        if (its_gain > best_gain) best_scale = its_scale, best_gain = its_gain;
    }
    return fminf(fmaxf(best_scale, -GREATEST_F16), GREATEST_F16);
}

// Writes value `index` of a row of q4_0. Byte i of a block's codes holds values i and i + 16.
INLINE void store_q4_0(uint64_t row, uint32_t index, float value, bool is_set_rows) {
    const bool fits = __all_sync(ALL_LANES, fabsf(value) <= 7 * GREATEST_F16);
    const uint16_t scale = to_f16(q4_0_scale(value));
    const uint32_t code = __float2int_rz(nearest_q4_0_level(__fmul_rn(value, over(1.0f, from_f16(scale))))) + 8;
    const uint32_t high = __shfl_xor_sync(ALL_LANES, code, WARP / 2), lane = index % WARP;
    const uint64_t block = row + static_cast<uint64_t>(index / WARP) * BYTES_Q4_0;
    if (lane == 0) *at<uint16_t>(block) = is_set_rows && !fits ? NAN_F16 : scale;
    if (lane < WARP / 2) at<uint8_t>(block + 2)[lane] = code | high << 4;
}
