// What the kernels of a whole delta net share: its convolution, its gates and the norm of its result.
#pragma once

#include "activate.cuh"
#include "slots.cuh"

constexpr uint32_t KEPT = DELTA_NET_TAPS - 1;

// A channel's inputs before a token, oldest first.
struct History {
    float values[KEPT];

    INLINE void push(float input) {
#pragma unroll
        for (uint32_t i = 0; i < KEPT; ++i) values[i] = i + 1 < KEPT ? values[i + 1] : input;
    }
};

// One channel of the convolution.
struct Channel {
    uint32_t index;
    float taps[KEPT + 1] = {};

    INLINE explicit Channel(uint32_t index) : index(index) {}

    INLINE uint64_t in(const Rows& rows, uint32_t i1, uint32_t i2) const {
        return row_of(rows, i1, i2, 0) + index * sizeof(float);
    }

    INLINE uint64_t remembered(const DeltaNetParams& p, uint32_t time, uint32_t slot) const {
        return row_of(p.history, time, slot, 0) + index * p.history_step;
    }

    INLINE float input(const DeltaNetParams& p, uint32_t token, uint32_t sequence) const {
        return __ldg(at<const float>(in(p.x, token, sequence)));
    }

    INLINE void load_taps(const DeltaNetParams& p) {
        const float* kernel = at<const float>(row_of(p.kernel, index, 0, 0));
#pragma unroll
        for (uint32_t i = 0; i <= KEPT; ++i) taps[i] = __ldg(kernel + i);
    }

    // Zeros, unless `slot` is one.
    INLINE History history_in(const DeltaNetParams& p, int32_t slot) const {
        uint64_t from = remembered(p, 0, slot);
        History history;
#pragma unroll
        for (uint32_t i = 0; i < KEPT; ++i, from += p.history.stride[0])
            history.values[i] = slot < 0 ? 0.0f : *at<float>(from);
        return history;
    }

    INLINE void store(const DeltaNetParams& p, const History& history, int32_t slot) const {
#pragma unroll
        for (uint32_t i = 0; i < KEPT; ++i) *at<float>(remembered(p, i, slot)) = history.values[i];
    }

    // Gives a token's result, and adds its input to the history.
    INLINE float take(History& history, float input) const {
        float sum = 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < KEPT; ++i) sum = fmaf(taps[i], history.values[i], sum);
        history.push(input);
        return fmaf(taps[KEPT], input, sum);
    }
};

// A token's gates in one value head, before their activations.
struct RawGates {
    float step, raw_beta, bias, rate;

    INLINE RawGates(const DeltaNetParams& p, uint32_t head, uint32_t token, uint32_t sequence) {
        step = __ldg(at<const float>(row_of(p.step, head, token, sequence)));
        raw_beta = __ldg(at<const float>(row_of(p.beta, head, token, sequence)));
        bias = p.step_bias ? __ldg(at<const float>(p.step_bias) + head) : 0.0f;
        rate = __ldg(at<const float>(p.rate) + head);
    }

    INLINE float log_decay() const { return __fmul_rn(activate(FUNCTION_SOFTPLUS, step + bias), rate); }
    INLINE float beta() const { return sigmoid(raw_beta); }
};

// What a query or a key is multiplied by, and a head's result, given the sum of its squares.
INLINE float key_norm_scale(const DeltaNetParams& p, float squares) {
    const float length = sqrtf(squares + p.key_eps);
    return 1.0f / (length < p.key_floor ? p.key_floor : length);
}
INLINE float result_norm_scale(const DeltaNetParams& p, float squares) { return 1.0f / sqrtf(squares / p.len + p.eps); }
