// The decode kernel for experts of any type. A block takes one slot of one token, and a run of its expert's rows.
//
// So a block keeps only one vector in shared memory, and a token's bits don't depend on the other tokens. For a mix,
// the last of a token's slots to finish a run of rows adds them all up.
#include "experts.cuh"
#include "last_block.cuh"
#include "matvec_int8.cuh"

INLINE Strips<1>* int8_vector() { return reinterpret_cast<Strips<1>*>(shared_vectors); }

INLINE float4* float_vector(const ExpertsParams& p) {
    return reinterpret_cast<float4*>(shared_vectors + p.int8_bytes / sizeof(uint4));
}

INLINE void keep_vector(const ExpertsParams& p, const Pair& pair) {
    const uint64_t x = row_of(p.x, pair.slot, pair.token, 0);
#pragma unroll 1
    for (uint32_t s = threadIdx.x / WARP; s * STRIP_LEN < p.len; s += blockDim.x / WARP) {
        const uint32_t i = s * WARP + threadIdx.x % WARP;
        const Eight eight = i < p.len / 8 ? load_eight(x, i) : Eight{};
        if (p.int8_bytes) keep_quantised(int8_vector()[s].of[0], eight);
        if (p.float_bytes) keep_floats(float_vector(p), s, eight);
    }
}

// The product of the first row in the team's even lanes, and of the second in its odd ones.
INLINE float multiply_rows(const ExpertsParams& p, uint32_t type, const uint64_t (&data)[2], const Team& team) {
    float sums[1][2] = {};
    const FloatRows floats = {{data[0], data[1]}, p.len, type};
    const auto vector = [&](int) { return float_vector(p); };
#define BLOCKS(Format, name) \
    case TYPE_##Format: dot_blocks<Format, TYPE_##Format>(p.len, data, int8_vector(), team, team.lane, sums); break;
#define FLOATS(Format, name) \
    case TYPE_##Format: dot_kept<Format>(floats, vector, team, sums); break;
    switch (type) {
        EACH_FORMAT(BLOCKS)
        EACH_PLAIN_FLOAT(FLOATS)
    default: dot_kept<FP8>(floats, vector, team, sums);
    }
#undef BLOCKS
#undef FLOATS
    float total = fold(sums[0][0], sums[0][1], 1);
#pragma unroll
    for (uint32_t step = 2; step < WARP; step *= 2) {
        if (step < team.lanes) total += __shfl_xor_sync(ALL_LANES, total, step);
    }
    return total;
}

// Rows `first` to `last` of one expert. A team takes two adjacent rows at a time, or a gate row with its up row.
INLINE void multiply_run(const ExpertsParams& p, uint32_t expert, float share, uint32_t first, uint32_t last,
                         float* out) {
    const Team team = {threadIdx.x & ((1u << p.lanes_log2) - 1), 1u << p.lanes_log2};
    const bool is_gated = p.activation != FUNCTION_NONE, second = threadIdx.x % 2;
    // Rows of two types can't share a loop, so then a team takes two gate rows, and two up rows after them.
    const bool apart = is_gated && p.banks[0].type != p.banks[1].type, together = is_gated && !apart;
    const auto rows_of = [&](uint32_t threads) { return (threads >> p.lanes_log2) * (together ? 1 : 2); };
#pragma unroll 1
    for (uint32_t start = first + rows_of(threadIdx.x / WARP * WARP); start <= last; start += rows_of(blockDim.x)) {
        // A team past the end repeats the last row, so that the whole warp reaches the shuffles.
        const uint32_t row = start + rows_of(threadIdx.x % WARP), own_row = row + (second && !together);
        const bool finishes = team.lane < 2 && own_row <= last;
        float gate = 0.0f, value = 0.0f;
#pragma unroll 1
        for (uint32_t is_up = 0; is_up <= apart; ++is_up) {
            const Bank &one = p.banks[is_up], &other = p.banks[is_up | together];
            const uint64_t rows[2] = {row_of(one.weights, min(row, last), expert, 0),
                                      row_of(other.weights, min(row + !together, last), expert, 0)};
            const float bias = finishes ? bias_of((second ? other : one).bias, expert, own_row) : 0.0f;
            value = multiply_rows(p, one.type, rows, team) + bias;
            if (!is_up) gate = value;
        }
        if (together) value = __shfl_xor_sync(ALL_LANES, value, 1);
        if (finishes && !(together && second)) out[own_row] = is_gated ? glu(p.activation, gate, value) : value * share;
    }
}

KERNEL __launch_bounds__(EXPERTS_THREADS, 1) void matvec_experts(const ExpertsParams p) {
    __shared__ uint32_t expert;
    __shared__ float share;
    const Pair pair = pair_numbered(p.choices, blockIdx.x);
    // The last warp is the least likely to have a strip to keep.
    if (threadIdx.x == blockDim.x - 1) {
        expert = expert_of(p.choices, pair);
        share = share_of(p.choices, pair);
    }
    keep_vector(p, pair);
    __syncthreads();

    const uint32_t first = blockIdx.y * p.block_rows, last = min(first + p.block_rows, p.rows) - 1;
    float* out = at<float>(row_of(p.out, pair.slot, pair.token, 0));
    if (expert != NO_ROW) {
        multiply_run(p, expert, share, first, last, out);
    } else {
        for (uint32_t row = first + threadIdx.x; row <= last; row += blockDim.x) out[row] = 0.0f;
    }

    if (!p.counters || !is_last_block(p.counters, pair.token * gridDim.y + blockIdx.y, p.choices.chosen)) return;
#pragma unroll 1
    for (uint32_t row = first + threadIdx.x; row <= last; row += blockDim.x) mix_value(p.mix, row, pair.token);
}
