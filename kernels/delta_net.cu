// All of a delta net between its input matrices and its output matrix, for a few tokens.
//
// A block takes one value head, and holds its whole state in registers: every load of the first token's slot is
// issued before the convolution starts. The blocks that share a key head each work out its query and key.
//
// Multiply-adds are spelt out, so that a token gets the same bits wherever it stands in a pass.
#include "delta_net.cuh"
#include "delta_rule.cuh"
#include "last_block.cuh"

constexpr uint32_t LEN = DELTA_NET_LEN, TOKENS = DELTA_NET_TOKENS;
constexpr uint32_t WARPS = DELTA_NET_THREADS / WARP, ROWS_AT_ONCE = DELTA_NET_THREADS / DELTA_LANES;

// The vectors that a head has for each token. At first a thread has one place in one of them.
enum Vector : uint32_t { QUERY, KEY, VALUE, GATE, VECTORS };
static_assert(DELTA_NET_THREADS == VECTORS * LEN);

// Shorter heads are padded with zeros.
struct alignas(16) Shared {
    float vectors[TOKENS][VECTORS][LEN];
    // What the rule gives, and the weight of the norm after it.
    float mixed[TOKENS][LEN], gain[LEN];
    float decay[TOKENS], beta[TOKENS];
};

INLINE uint32_t my_vector() { return threadIdx.x / LEN; }
INLINE uint32_t my_place() { return threadIdx.x % LEN; }
INLINE uint32_t my_head() { return blockIdx.x; }
INLINE uint32_t my_sequence() { return blockIdx.y; }

INLINE SlotUse use_of(const DeltaNetParams& p, uint32_t token) { return slot_use(p.slots, token, p.tokens, my_sequence()); }

// A load for a token past the last repeats the last, so that no branch keeps loads apart.
INLINE uint32_t clamped(const DeltaNetParams& p, uint32_t token) { return min(token, p.tokens - 1); }

// The channel of the convolution that gives a thread's place in the query, the key or the value.
struct OwnChannel : Channel {
    History first_history = {};

    INLINE OwnChannel(const DeltaNetParams& p, uint32_t key_head)
        : Channel((my_vector() * p.key_heads + (my_vector() == VALUE ? my_head() : key_head)) * p.len + my_place()) {}

    // The inputs wait in shared memory, since the state needs the registers.
    INLINE void load(const DeltaNetParams& p, Shared& shared, int32_t first_slot) {
        float inputs[TOKENS];
        load_taps(p);
#pragma unroll
        for (uint32_t token = 0; token < TOKENS; ++token) inputs[token] = input(p, clamped(p, token), my_sequence());
        first_history = history_in(p, first_slot);
#pragma unroll
        for (uint32_t token = 0; token < TOKENS; ++token) shared.vectors[token][my_vector()][my_place()] = inputs[token];
    }

    // Turns the history that the token before left into the one that this token starts from.
    INLINE SlotUse begin(const DeltaNetParams& p, uint32_t token, History& history) const {
        const SlotUse use = use_of(p, token);
        if (token > 0 && use.load != TOKEN_BEFORE) history = history_in(p, use.load);
        return use;
    }

    INLINE void convolve(const DeltaNetParams& p, Shared& shared) const {
        History history = first_history;
#pragma unroll 1
        for (uint32_t token = 0; token < p.tokens; ++token) {
            begin(p, token, history);
            float& value = shared.vectors[token][my_vector()][my_place()];
            value = take(history, value);
        }
    }

    // By now the results have replaced the inputs in shared memory, so it reads those again.
    INLINE void store_history(const DeltaNetParams& p) const {
        History history = first_history;
#pragma unroll 1
        for (uint32_t token = 0; token < p.tokens; ++token) {
            const int32_t slot = begin(p, token, history).store;
            history.push(input(p, token, my_sequence()));
            if (slot >= 0) store(p, history, slot);
        }
    }
};

INLINE void pad_vector(const DeltaNetParams& p, Shared& shared) {
    for (uint32_t token = 0; token < p.tokens; ++token) shared.vectors[token][my_vector()][my_place()] = 0.0f;
}

// The work of the threads of the last vector: the output's gate and gain, and each token's decay and beta.
INLINE void load_gates(const DeltaNetParams& p, Shared& shared) {
    const uint32_t i = my_place();
    const RawGates raw(p, my_head(), clamped(p, i), my_sequence());
    const float gain = i < p.len ? __ldg(at<const float>(p.gain) + i) : 0.0f;
    float gates[TOKENS];
#pragma unroll
    for (uint32_t token = 0; token < TOKENS; ++token) {
        const float* row = at<const float>(row_of(p.gate, my_head(), clamped(p, token), my_sequence()));
        gates[token] = i < p.len ? __ldg(row + i) : 0.0f;
    }

#pragma unroll
    for (uint32_t token = 0; token < TOKENS; ++token) shared.vectors[token][GATE][i] = gates[token];
    shared.gain[i] = gain;
    if (i < p.tokens) {
        shared.decay[i] = expf(raw.log_decay());
        shared.beta[i] = raw.beta();
    }
}

// A vector as a warp holds it.
struct WarpVector {
    float values[LEN / WARP];

    INLINE static uint32_t place(uint32_t i) { return i * WARP + threadIdx.x % WARP; }

    INLINE float squares() const {
        float sum = 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < LEN / WARP; ++i) sum = fmaf(values[i], values[i], sum);
        return reduce_lanes(sum, Sum());
    }
};

// Applies SiLU to every vector, and gives queries and keys a length of one.
INLINE void activate_vectors(const DeltaNetParams& p, Shared& shared) {
#pragma unroll 1
    for (uint32_t index = threadIdx.x / WARP; index < p.tokens * VECTORS; index += WARPS) {
        float* row = shared.vectors[index / VECTORS][index % VECTORS];
        WarpVector x;
#pragma unroll
        for (uint32_t i = 0; i < LEN / WARP; ++i) x.values[i] = silu(row[x.place(i)]);
        const float scale = index % VECTORS <= KEY ? key_norm_scale(p, x.squares()) : 1.0f;
#pragma unroll
        for (uint32_t i = 0; i < LEN / WARP; ++i) row[x.place(i)] = x.place(i) < p.len ? x.values[i] * scale : 0.0f;
    }
}

// A thread's parts of the head's state.
struct State {
    using Part = RowPart<4, LEN / 4 / DELTA_LANES>;
    static constexpr uint32_t PARTS = LEN / ROWS_AT_ONCE;
    Part parts[PARTS];

    INLINE static uint32_t row(uint32_t part) { return part * ROWS_AT_ONCE + threadIdx.x / DELTA_LANES; }

    INLINE static float* home(const DeltaNetParams& p, uint32_t part, uint32_t slot) {
        return at<float>(row_of(p.state, row(part), my_head(), slot));
    }

    INLINE void load(const DeltaNetParams& p, int32_t slot) {
#pragma unroll
        for (uint32_t i = 0; i < PARTS; ++i) parts[i].load(home(p, i, slot), slot != ZEROS && row(i) < p.len ? p.len : 0);
    }

    INLINE void store(const DeltaNetParams& p, int32_t slot) const {
#pragma unroll
        for (uint32_t i = 0; i < PARTS; ++i) parts[i].store(home(p, i, slot), row(i) < p.len ? p.len : 0);
    }

    INLINE void take_token(const DeltaNetParams& p, Shared& shared, uint32_t token) {
        const auto& vectors = shared.vectors[token];
        Part vector;
        vector.load(vectors[KEY], LEN);
#pragma unroll
        for (uint32_t i = 0; i < PARTS; ++i)
            parts[i].update(vector, vectors[VALUE][row(i)], shared.decay[token], shared.beta[token]);
        vector.load(vectors[QUERY], LEN);
#pragma unroll
        for (uint32_t i = 0; i < PARTS; ++i) {
            const float result = p.scale * parts[i].dot(vector);
            if (threadIdx.x % DELTA_LANES == 0) shared.mixed[token][row(i)] = result;
        }
    }
};

// A warp normalises a token's result, and gates it.
INLINE void store_results(const DeltaNetParams& p, const Shared& shared) {
    static_assert(TOKENS <= WARPS);
    const uint32_t token = threadIdx.x / WARP;
    if (token >= p.tokens) return;
    WarpVector x;
#pragma unroll
    for (uint32_t i = 0; i < LEN / WARP; ++i) x.values[i] = shared.mixed[token][x.place(i)];
    const float scale = result_norm_scale(p, x.squares());
    float* out = at<float>(row_of(p.out, my_head(), token, my_sequence()));
#pragma unroll
    for (uint32_t i = 0; i < LEN / WARP; ++i) {
        const uint32_t place = x.place(i);
        if (place < p.len) out[place] = x.values[i] * scale * shared.gain[place] * shared.vectors[token][GATE][place];
    }
}

KERNEL __launch_bounds__(DELTA_NET_THREADS, 2) void delta_net(const DeltaNetParams p) {
    __shared__ Shared shared;
    const bool has_channel = my_vector() != GATE && my_place() < p.len;
    const uint32_t key_head = my_head() % p.key_heads;
    // The small loads go first, so that they don't queue behind the state.
    OwnChannel channel(p, key_head);
    const int32_t first_slot = use_of(p, 0).load;
    if (has_channel) channel.load(p, shared, first_slot);
    if (my_vector() == GATE) load_gates(p, shared);
    State state;
    state.load(p, first_slot);
    if (has_channel) channel.convolve(p, shared);
    else if (my_vector() != GATE) pad_vector(p, shared);
    __syncthreads();
    activate_vectors(p, shared);

    // A key head's history is rewritten only when every block that shares it has read it.
    const uint32_t counter = my_sequence() * p.key_heads + key_head;
    const bool is_last = is_last_block(p.counters, counter, gridDim.x / p.key_heads);
    if (has_channel && (is_last || my_vector() == VALUE)) channel.store_history(p);

#pragma unroll 1
    for (uint32_t token = 0; token < p.tokens; ++token) {
        const SlotUse use = use_of(p, token);
        if (token > 0 && use.load != TOKEN_BEFORE) state.load(p, use.load);
        state.take_token(p, shared, token);
        if (use.store >= 0) state.store(p, use.store);
    }
    __syncthreads();
    store_results(p, shared);
}
