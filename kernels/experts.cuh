// Reading what a token chose, and adding up its experts' products.
#pragma once

#include "params/experts.h"
#include "rows.cuh"

struct Pair {
    uint32_t slot, token;
};

INLINE Pair pair_numbered(const Choices& choices, uint32_t number) {
    return {number % choices.chosen, number / choices.chosen};
}

// The place of a pair's expert among those that the card has, or NO_ROW.
INLINE uint32_t expert_of(const Choices& choices, const Pair& pair) {
    return row_named(TYPE_I32, row_of(choices.indices, pair.token, 0, 0), pair.slot, choices.first, choices.held);
}

INLINE float share_of(const Choices& choices, const Pair& pair) {
    return choices.shares.data ? at<const float>(row_of(choices.shares, pair.token, 0, 0))[pair.slot] : 1.0f;
}

// Without a bias it is -0, which changes nothing that it is added to.
INLINE float bias_of(const Rows& biases, uint32_t expert, uint32_t row) {
    return biases.data ? __ldg(at<const float>(row_of(biases, expert, 0, 0)) + row) : -0.0f;
}

// One value of a mix, added up in the order of the slots and then of the addends.
INLINE void mix_value(const MixParams& p, uint32_t row, uint32_t token) {
    float sum = 0.0f;
#pragma unroll 8
    for (uint32_t slot = 0; slot < p.chosen; ++slot)
        sum += __ldcg(at<const float>(row_of(p.products, slot, token, 0)) + row);
#pragma unroll
    for (const Rows& addend : p.addends) {
        if (addend.data) sum += at<const float>(row_of(addend, token, 0, 0))[row];
    }
    at<float>(row_of(p.out, token, 0, 0))[row] = sum;
}
