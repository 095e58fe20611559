// What the tensor-core matmuls share. A block takes TILE_ROWS rows of weights, and each warp 32 of them by 64
// columns. For a gated product a warp's rows are 16 of the gate and the same 16 of up.
#pragma once

#include "last_block.cuh"
#include "mma.cuh"
#include "tile_share.cuh"

constexpr uint32_t WARP_COLUMNS = 64;

// Row `m` of two and column `n` of eight, each laid out as an mma's `c`.
struct WarpTile {
    float sums[2][8][4];
};

// Where row `local` of this block's tile is. Rows past the end repeat the last.
INLINE uint64_t tile_row(const MatmulParams& p, const Tile& tile, uint32_t local) {
    const MatmulJob& job = tile.job;
    if (p.activation == FUNCTION_NONE)
        return weight_row(job.weights, min(tile.first_row + local, job.rows - 1), tile.batch);
    const uint32_t row = min(tile.first_row + local / 32 * 16 + local % 16, job.rows - 1);
    return local & 16 ? weight_row(job.up, row, tile.batch) : weight_row(job.weights, row, tile.batch);
}

// The steps along the rows that a block takes, of `count`. There are at least as many as splits.
struct Steps {
    uint32_t first, end;
};

INLINE Steps my_steps(const MatmulParams& p, uint32_t count) {
    if (p.splits <= 1) return {0, count};
    return {count * blockIdx.z / p.splits, count * (blockIdx.z + 1) / p.splits};
}

// Whether this block goes on to store the tile. Of blocks that split it, that is the last, which then has the sum of
// all their products, added in the order of the splits. `room` and `columns` count those of the products.
template <int COUNT>
INLINE bool join_splits(const MatmulParams& p, WarpTile (&products)[COUNT], uint32_t room, uint32_t columns,
                        uint32_t row_warp, uint32_t warp_column) {
    if (p.splits <= 1) return true;
    // A split's sums lie by eight columns, then by 16 rows, then by register and lane. They move one at a time: wider
    // moves would tie their registers together, which costs the main loop hundreds of instructions.
    constexpr uint32_t EIGHT_COLUMNS = 8 * TILE_ROWS;
    const uint32_t tile = blockIdx.y * gridDim.x + blockIdx.x, split_len = (room + 7) / 8 * EIGHT_COLUMNS;
    float* first = at<float>(p.partials) + static_cast<uint64_t>(tile) * p.splits * split_len +
                   (warp_column * TILE_ROWS + row_warp * 8 * WARP + threadIdx.x % WARP);
    const auto each_sum = [&](uint32_t split, auto visit) {
        float* places = first + split * split_len;
#pragma unroll
        for (int n = 0; n < 8; ++n) {
            if (warp_column + 8 * n >= columns) break;
#pragma unroll
            for (int i = 0; i < 8 * COUNT; ++i)
                visit(products[i / 8].sums[i / 4 % 2][n][i % 4], places + (n * EIGHT_COLUMNS + i * WARP));
        }
    };
    each_sum(blockIdx.z, [](float& sum, float* place) {
        __stcg(place, sum);
        sum = 0.0f;
    });
    if (!is_last_block(p.counters, tile, p.splits)) return false;
#pragma unroll 1
    for (uint32_t split = 0; split < p.splits; ++split)
        each_sum(split, [](float& sum, const float* place) { sum += __ldcg(place); });
    return true;
}

// Each thread's sums for 32 columns, where a loop can index them: eight columns of four rows.
struct Spill {
    float sums[8][4][WARP];
};

// Stores a warp's products, of COUNT times 32 rows, in a loop so that the code stays small. Every thread must call it.
// A column of the result is the sum of PARTS adjacent ones of the products, times scale(its vector).
template <uint32_t PARTS, uint32_t WIDTH, int COUNT, class Scale>
INLINE void finish_tile(const MatmulParams& p, const Tile& tile, WarpTile (&products)[COUNT], Spill& spill,
                        uint32_t row_warp, uint32_t warp_column, Scale scale) {
    if (!join_splits(p, products, min(WIDTH, p.columns * PARTS), tile.columns * PARTS, row_warp, warp_column)) return;
    const uint32_t lane = threadIdx.x % WARP;
    const bool glu = p.activation != FUNCTION_NONE;
#pragma unroll 1
    for (uint32_t part = 0; part < 2 * COUNT; ++part) {
#pragma unroll
        for (int known = 0; known < 2 * COUNT; ++known) {
            if (known != part) continue;
#pragma unroll
            for (int i = 0; i < 32; ++i) {
                const int m = i / 16, n = i / 4 % 4, c = i % 4;
                spill.sums[2 * n + c % 2][2 * m + c / 2][lane] = products[known / 2].sums[m][known % 2 * 4 + n][c];
            }
        }
        const uint32_t row = tile.first_row + ((row_warp + part / 2) * 32 >> glu) + lane / 4;
        // A gated product's last two are the up rows of its first two.
        float biases[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) biases[r] = tile_bias(p, tile, glu && r >= 2, row + 8 * (glu ? r % 2 : r));
#pragma unroll 1
        for (uint32_t i = 0; i < 8; i += PARTS) {
            const uint32_t index = (warp_column + part % 2 * 32 + i / 2 * 8 + lane % 4 * 2 + i % 2) / PARTS;
            if (index >= tile.columns) break;
            const Column column = tile_column(p, tile, index);
            const Destination destination(tile, column, row);
            const float factor = scale(column.vector);
            float values[4];
#pragma unroll
            for (int r = 0; r < 4; ++r) {
                const float sum = spill.sums[i][r][lane];
                values[r] = (PARTS == 2 ? sum + spill.sums[i + 1][r][lane] : sum) * factor + biases[r];
            }
            destination.store<8>(p, values, tile.job.rows - min(row, tile.job.rows));
        }
    }
}
