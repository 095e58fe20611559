// The order of the values in a row, for finding its greatest.
#pragma once

#include "common.cuh"
#include "params/rows.h"

// Orders values as numbers do, with both zeros equal and NaN least.
INLINE uint32_t rank_of(float value) {
    const uint32_t bits = value == 0.0f ? 0 : __float_as_uint(value);
    return value != value ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
}

// The rank that a NaN's bits would have as a number, which is above that of infinity.
constexpr uint32_t NAN_RANK = 0xffc00000;

// A value's rank, with NaN greatest, above its inverted index. The keys of a row differ, and none is zero.
INLINE unsigned long long top_key(const TopParams& p, const float* x, uint32_t i) {
    const float value = x[i << p.of_pairs];
    const uint32_t index = p.of_pairs ? static_cast<uint32_t>(x[2 * i + 1]) : p.first + i;
    return static_cast<unsigned long long>(value != value ? NAN_RANK : rank_of(value)) << 32 | ~index;
}

// The greatest key under `bound` among every `step`th value from `first`, or zero.
INLINE unsigned long long greatest_key(const TopParams& p, const float* x, uint32_t first, uint32_t step,
                                       unsigned long long bound) {
    unsigned long long best = 0;
#pragma unroll 4
    for (uint32_t i = first; i < p.extent.len; i += step) {
        if (const unsigned long long key = top_key(p, x, i); key < bound) best = max(best, key);
    }
    return best;
}
