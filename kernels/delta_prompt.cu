// The kernels on either side of delta_scan: for the rule alone, and for all of a delta net between its matrices.
#include "delta_net.cuh"
#include "delta_prepare.cuh"
#include "delta_rule.cuh"

#define PROMPT_KERNEL KERNEL __launch_bounds__(RECURRENT_THREADS, 4)

// With the hardware's approximate exp and division, which are far finer than f16. Too great a divisor gives zero.
INLINE float quick_silu(float x) { return __fdividef(x, 1.0f + __expf(-x)); }

PROMPT_KERNEL void delta_prepare(const DeltaChunkParams p) {
    __shared__ PrepareShared shared;
    const DeltaParams& rule = p.rule;
    const auto row = [](const Rows& rows, uint32_t head, uint32_t token) {
        return at<const float>(row_of(rows, head, token, my_sequence()));
    };
    const uint32_t own = loaded_token(rule, VectorPart::token());
    const VectorPart query(row(rule.q, my_key_head(), own)), key(row(rule.k, my_key_head(), own));
    query.store(shared.vectors.queries, shared.query_units, 1.0f);
    key.store(shared.vectors.keys, shared.key_units, 1.0f);
    finish_chunk(p, shared, [&](uint32_t head, uint32_t token) {
        return Gates{*row(rule.gate, head, token), *row(rule.beta, head, token)};
    });
}

// The tokens whose inputs a chunk's convolution reads: its own, and the KEPT before.
struct Window {
    static constexpr uint32_t TOKENS = KEPT + CHUNK;
    // Lane i has the load of the window's token i, and `loads` a bit for each such token that doesn't carry on.
    int32_t load;
    uint32_t loads;

    // Those before the pass wrap round, and so don't exist either.
    INLINE static uint32_t token(uint32_t place) { return my_chunk() * CHUNK + place - KEPT; }

    INLINE explicit Window(const DeltaNetParams& p) {
        const uint32_t own = token(threadIdx.x % WARP);
        load = own < p.tokens ? slot_use(p.slots, own, p.tokens, my_sequence()).load : TOKEN_BEFORE;
        loads = __ballot_sync(ALL_LANES, load != TOKEN_BEFORE);
    }

    // Convolves one of the heads of q, k and v with a thread for each channel, and applies SiLU.
    INLINE void convolve(const DeltaNetParams& p, uint32_t head, float (&results)[CHUNK]) const {
        Channel channel(head * KEY_LEN + threadIdx.x);
        channel.load_taps(p);
        float inputs[TOKENS];
        uint64_t from = channel.in(p.x, my_chunk() * CHUNK, my_sequence()) - KEPT * p.x.stride[0];
        UNROLLED(i, TOKENS) {
            inputs[i] = token(i) < p.tokens ? __ldg(at<const float>(from)) : 0.0f;
            from += p.x.stride[0];
        }
        History history = {};
        const auto take = [&](uint32_t i) {
            const float sum = channel.take(history, inputs[i]);
            if (i >= KEPT) results[i - KEPT] = sum;
        };
        if (loads == 0) {
            UNROLLED(i, TOKENS) take(i);
        } else {
            // Every token may begin a sequence, so all the loads are issued before any is waited for.
            History loaded[TOKENS];
            UNROLLED(i, TOKENS) loaded[i] = channel.history_in(p, __shfl_sync(ALL_LANES, load, i));
            UNROLLED(i, TOKENS) {
                if (loads >> i & 1) history = loaded[i];
                take(i);
            }
        }
        UNROLLED(i, CHUNK) results[i] = quick_silu(results[i]);
    }
};

// As delta_prepare, from the convolution's inputs and the raw gates. It leaves v where the net's result will be.
PROMPT_KERNEL void delta_net_prepare(const DeltaNetChunkParams p) {
    static_assert(RECURRENT_THREADS == KEY_LEN);
    __shared__ PrepareShared shared;
    __shared__ alignas(16) float convolved[2][CHUNK][KEY_LEN];
    const DeltaNetParams& net = p.net;
    const Window window(net);
    const uint32_t first_value = 2 * net.key_heads, first_token = my_chunk() * CHUNK;
#pragma unroll 1
    for (uint32_t head = my_key_head(); head < first_value + p.chunks.heads; head += net.key_heads) {
        float results[CHUNK];
        window.convolve(net, head, results);
        if (head < first_value) {
            UNROLLED(i, CHUNK) convolved[head >= net.key_heads][i][threadIdx.x] = results[i];
            continue;
        }
        uint64_t to = row_of(net.out, head - first_value, first_token, my_sequence()) + threadIdx.x * sizeof(float);
        UNROLLED(i, CHUNK) {
            if (first_token + i < net.tokens) *at<float>(to) = results[i];
            to += net.out.stride[1];
        }
    }
    __syncthreads();
    const VectorPart query(convolved[0][VectorPart::token()]), key(convolved[1][VectorPart::token()]);
    const auto norm_scale = [&](const VectorPart& vector) {
        return key_norm_scale(net, vector.reduce([](float x) { return x * x; }, Sum()));
    };
    query.store(shared.vectors.queries, shared.query_units, norm_scale(query));
    key.store(shared.vectors.keys, shared.key_units, norm_scale(key));
    finish_chunk(p.chunks, shared, [&](uint32_t head, uint32_t token) {
        const RawGates gates(net, head, token, my_sequence());
        return Gates{gates.log_decay(), gates.beta()};
    });
}

// A thread does one channel's stores in their order. It visits only the tokens whose inputs some store keeps.
INLINE void store_histories(const DeltaNetParams& p, const Channel& channel) {
    const auto use_of = [&](uint32_t token) { return slot_use(p.slots, token, p.tokens, my_sequence()); };
    History history = {};
    for (uint32_t start = 0; start < p.tokens; start += WARP) {
        const uint32_t own = start + threadIdx.x % WARP;
        bool is_kept = false;
        UNROLLED(later, KEPT) is_kept |= use_of(min(own + later, p.tokens - 1)).store >= 0;
        for (uint32_t left = __ballot_sync(ALL_LANES, is_kept && own < p.tokens); left; left &= left - 1) {
            const uint32_t token = start + __ffs(left) - 1;
            const SlotUse use = use_of(token);
            if (use.load != TOKEN_BEFORE) history = channel.history_in(p, use.load);
            history.push(channel.input(p, token, my_sequence()));
            if (use.store >= 0) channel.store(p, history, use.store);
        }
    }
}

// Eight lanes normalise one token's result in one head, and gate it.
INLINE void gate_results(const DeltaNetChunkParams& p, uint32_t head) {
    const DeltaNetParams& net = p.net;
    const uint32_t own = my_chunk() * CHUNK + threadIdx.x / DELTA_LANES;
    const uint32_t len = own < net.tokens ? KEY_LEN : 0;
    float* out = at<float>(row_of(net.out, head, own, my_sequence()));
    RowPart<4, KEY_LEN / 4 / DELTA_LANES> mixed, gate, gain;
    mixed.load(out, len);
    gate.load(at<const float>(row_of(net.gate, head, own, my_sequence())), len);
    gain.load(at<const float>(net.gain), len);
    const float scale = result_norm_scale(net, mixed.dot(mixed));
    UNROLLED(i, KEY_LEN / DELTA_LANES) mixed[i] = mixed[i] * scale * gain[i] * quick_silu(gate[i]);
    mixed.store(out, len);
}

// A block takes one chunk of one value head. The history is rewritten here, since a block of delta_net_prepare can't
// know whether the others have read it.
PROMPT_KERNEL void delta_net_finish(const DeltaNetChunkParams p) {
    static_assert(RECURRENT_THREADS == CHUNK * DELTA_LANES);
    gate_results(p, blockIdx.y);
    // The first blocks each take the channels of one of the heads of q, k and v, or of several if the grid is small.
    const uint32_t all_heads = 2 * p.net.key_heads + p.chunks.heads;
    for (uint32_t head = blockIdx.y * gridDim.x + blockIdx.x; head < all_heads; head += gridDim.x * gridDim.y)
        store_histories(p.net, Channel(head * KEY_LEN + threadIdx.x));
}
