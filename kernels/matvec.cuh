// The frame of every matrix-vector kernel. A team of 8 to 32 lanes takes two rows at a time, so that each load
// of activations serves both: two adjacent rows, or a gate row with its up row.
//
// A column's bits depend on the team's size and on nothing else of the launch. To keep that so, these kernels
// spell out each fused multiply-add: the compiler might choose them differently for each column.
#pragma once

#include "matmul.cuh"

struct Team {
    uint32_t lane, lanes;
};

// A comment in the PTX, by which tools/kernel_report.py knows the format of the loop that it is in.
template <uint32_t TYPE> INLINE void name_loop() { asm volatile("// loop of type %0" : : "n"(TYPE)); }

// The columns of x that a block takes.
struct Columns {
    uint32_t first, count;
};

template <int COLUMNS> INLINE Columns my_columns(const MatmulParams& p) {
    return {blockIdx.y * COLUMNS, min(COLUMNS, p.columns - blockIdx.y * COLUMNS)};
}

// One step of two reductions for the price of one. Lanes with the bit `step` go on with `high`, the rest with `low`.
INLINE float fold(float low, float high, uint32_t step) {
    const bool is_high = threadIdx.x & step;
    return (is_high ? high : low) + __shfl_xor_sync(ALL_LANES, is_high ? low : high, step);
}

// Leaves the team's totals for COUNT columns, of up to four. Lane 2c + r of every eight gets row r of column c.
template <int COUNT> INLINE float reduce_team(const float (*sums)[2], const Team& team) {
    float totals[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) totals[c] = c < COUNT ? fold(sums[c][0], sums[c][1], 1) : totals[COUNT - 1];
    const float low = fold(totals[0], totals[1], 2);
    float total = fold(low, COUNT > 2 ? fold(totals[2], totals[3], 2) : low, 4);
#pragma unroll
    for (uint32_t step = 8; step < WARP; step *= 2) {
        if (step < team.lanes) total += __shfl_xor_sync(ALL_LANES, total, step);
    }
    return total;
}

// The column, of four, that reduce_team leaves in this lane.
INLINE uint32_t lane_column() { return threadIdx.x / 2 % 4; }

// Calls dot(type, rows, team, sums) for each of this thread's pairs of rows, and stores the sums times `scale`.
// With MIXED, a gate and an up matrix may differ in type.
template <int COLUMNS, bool MIXED, class Dot>
INLINE void multiply_pairs(const MatmulParams& p, const Batch& batch, const Columns& columns, float scale, Dot dot) {
    static_assert(COLUMNS <= 4 || (COLUMNS % 4 == 0 && !MIXED));
    // Warps are numbered across blocks first, so that a partial round still reaches every multiprocessor.
    const uint32_t warp = threadIdx.x / WARP * gridDim.x + blockIdx.x;
    const bool glu = p.activation != FUNCTION_NONE, second = threadIdx.x % 2;

#pragma unroll 1
    for (uint32_t j = 0; j < p.job_count; ++j) {
        const MatmulJob& job = p.jobs[j];
        const uint32_t place = warp - job.first_warp;
        if (place >= job.warps) continue;
        const uint32_t lanes = 1 << job.lanes_log2, teams = WARP >> job.lanes_log2;
        const Team team = {threadIdx.x & (lanes - 1), lanes};
        // Rows of two types can't share a loop, so then a team takes two gate rows, and two up rows after them.
        const bool apart = MIXED && job.up_type != job.type, together = glu && !apart;
        const uint32_t pairs = together ? job.rows : (job.rows + 1) / 2, last = job.rows - 1;
        const uint32_t turn = place - job.first + (place < job.first ? job.warps : 0);
#pragma unroll 1
        for (uint32_t first_pair = turn * teams; first_pair < pairs; first_pair += job.warps * teams) {
            // A team past the end repeats the last row, so that the whole warp reaches the shuffles.
            const uint32_t row = (first_pair + (threadIdx.x % WARP >> job.lanes_log2)) * (together ? 1 : 2);
            float gate = 0.0f;
#pragma unroll 1
            for (uint32_t is_up = 0; is_up <= apart; ++is_up) {
                const Rows& weights = is_up ? job.up : job.weights;
                const uint64_t first = weight_row(weights, min(row, last), batch);
                const uint64_t rows[2] = {first, together ? weight_row(job.up, min(row, last), batch)
                                                          : first + (row < last ? weights.stride[0] : 0)};
                float sums[COLUMNS][2] = {};
                dot(is_up ? job.up_type : job.type, rows, team, sums);

#pragma unroll
                for (int pass = 0; pass < COLUMNS; pass += 4) {
                    if (pass > 0 && pass >= columns.count) break;
                    float value = __fmul_rn(reduce_team<(COLUMNS < 4 ? COLUMNS : 4)>(sums + pass, team), scale);
                    if (!is_up) gate = value;
                    if (apart && !is_up) break;
                    if (together) value = __shfl_xor_sync(ALL_LANES, value, 1);
                    if (glu) value = ::glu(p.activation, gate, value);
                    const uint32_t column = pass + lane_column();
                    if (team.lane < 8 && column < columns.count && !(together && second) && row + second <= last) {
                        store_product(job, row + second, columns.first + (COLUMNS == 1 ? 0 : column), batch, value);
                    }
                }
            }
        }
    }
}
