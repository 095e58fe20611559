// The ops that carry state from token to token.
#include "activate.cuh"
#include "delta_rule.cuh"
#include "slots.cuh"

// A thread takes one channel through a run of tokens. The thread of the first run also keeps the channel's history: it
// goes through every token, does all the loads and stores in their order, and computes the results that reach back
// before the start of a sequence. So no two threads touch the same history.
KERNEL __launch_bounds__(RECURRENT_THREADS) void causal_conv(const ConvolutionParams p) {
    // The inputs before `first`, the token that began the current sequence. A thread uses only its own column.
    __shared__ float earlier[CONVOLUTION_TOKENS][RECURRENT_THREADS];
    const uint32_t channel = blockIdx.x * blockDim.x + threadIdx.x, batch = blockIdx.z;
    if (channel >= p.channels) return;
    const auto place = [&](const Rows& rows, uint32_t i1, uint32_t i2) { return at<float>(row_of(rows, i1, i2, 0)) + channel; };
    const auto remembered = [&](uint32_t time, uint32_t slot) {
        return at<float>(row_of(p.history, time, slot, 0) + channel * p.history_step);
    };
    const float* taps = at<const float>(row_of(p.kernel, channel, 0, 0));
    const bool is_keeper = blockIdx.y == 0;
    const uint32_t begin = blockIdx.y * CONVOLUTION_TOKENS, end = min(p.tokens, begin + CONVOLUTION_TOKENS);
    // The others look back only far enough to tell which results are the keeper's. A run is no shorter than that.
    uint32_t first = 0;
    for (uint32_t token = is_keeper ? 0 : begin - p.kept; token < (is_keeper ? p.tokens : end); ++token) {
        const SlotUse use = slot_use(p.slots, token, p.tokens, batch);
        if (use.load != TOKEN_BEFORE) first = token;
        if (is_keeper && first == token) {
            for (uint32_t time = 0; time < p.kept; ++time)
                earlier[time][threadIdx.x] = use.load == ZEROS ? 0.0f : *remembered(time, use.load);
        }
        const auto input_at = [&](uint32_t tap) {
            const uint32_t time = token - first + tap;
            return time < p.kept ? earlier[time][threadIdx.x] : __ldg(place(p.x, token + tap - p.kept, batch));
        };
        if (token - first < p.kept ? is_keeper : token >= begin && token < end) {
            float sum = 0.0f;
            for (uint32_t tap = 0; tap <= p.kept; ++tap) sum = fmaf(taps[tap], input_at(tap), sum);
            *place(p.out, token, batch) = activate(p.activation, sum);
        }
        if (is_keeper && use.store >= 0) {
            for (uint32_t time = 0; time < p.kept; ++time) *remembered(time, use.store) = input_at(time + 1);
        }
    }
}

// Each row of the state stays in registers for a whole sequence: memory sees it only where a token loads or stores a
// slot.
template <uint32_t WIDTH, uint32_t COUNT> INLINE void delta_rule(const DeltaParams& p) {
    const uint32_t row = (blockIdx.x * blockDim.x + threadIdx.x) / DELTA_LANES;
    const uint32_t head = blockIdx.y, key_head = head % p.key_heads, batch = blockIdx.z;
    // Lanes past the last row touch no memory, but have to take part in the shuffles.
    const uint32_t len = row < p.value_len ? p.len : 0;
    const auto home = [&](uint32_t slot) { return at<float>(row_of(p.state, row, head, slot)); };
    RowPart<WIDTH, COUNT> state = {}, q, k;
    for (uint32_t token = 0; token < p.tokens; ++token) {
        const SlotUse use = slot_use(p.slots, token, p.tokens, batch);
        q.load(at<const float>(row_of(p.q, key_head, token, batch)), len);
        k.load(at<const float>(row_of(p.k, key_head, token, batch)), len);
        const float v = len ? at<const float>(row_of(p.v, head, token, batch))[row] : 0.0f;
        const float decay = expf(*at<const float>(row_of(p.gate, head, token, batch)));
        const float beta = *at<const float>(row_of(p.beta, head, token, batch));
        if (use.load != TOKEN_BEFORE) state.load(home(use.load), use.load == ZEROS ? 0 : len);
        state.update(k, v, decay, beta);
        const float result = p.scale * state.dot(q);
        if (len && threadIdx.x % DELTA_LANES == 0) at<float>(row_of(p.out, head, token, batch))[row] = result;
        if (use.store >= 0) state.store(home(use.store), len);
    }
}

#define DELTA_KERNEL KERNEL __launch_bounds__(RECURRENT_THREADS)

DELTA_KERNEL void delta_rule_128(const DeltaParams p) { delta_rule<4, 128 / 4 / DELTA_LANES>(p); }

// For rows that are longer, or that aren't aligned to 16 bytes.
DELTA_KERNEL void delta_rule_256(const DeltaParams p) { delta_rule<1, 256 / DELTA_LANES>(p); }
