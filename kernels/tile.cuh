// What the tensor-core matmuls share. A block takes TILE_ROWS rows of weights, and each warp 32 of them by 64
// columns. For a gated product a warp's rows are 16 of the gate and the same 16 of up.
#pragma once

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

// One warp's half of a tile on its way out. The padding keeps the writes on different banks.
struct Spill {
    float columns[WARP_COLUMNS / 2][36];
};

// Stores a warp's tile by way of shared memory, so that lanes write adjacent rows and the code stays small.
// A column of the result is the sum of PARTS adjacent ones of the tile, times scale(its vector).
template <uint32_t PARTS, class Scale>
INLINE void store_tile(const MatmulParams& p, const Tile& tile, const WarpTile& products, Spill& spill,
                       uint32_t row_warp, uint32_t warp_column, Scale scale) {
    const uint32_t lane = threadIdx.x % WARP;
    const bool glu = p.activation != FUNCTION_NONE;
    const uint32_t row = tile.first_row + (row_warp * 32 >> glu) + lane;
    const float2 biases = biases_of(p, tile, row);
#pragma unroll 1
    for (uint32_t half = 0; half < 2; ++half) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            const int m = i / 16, n = i / 4 % 4, c = i % 4;
            spill.columns[8 * n + lane % 4 * 2 + c % 2][16 * m + c / 2 * 8 + lane / 4] =
                half == 0 ? products.sums[m][n][c] : products.sums[m][n + 4][c];
        }
        __syncwarp();
        if (row >= tile.job.rows || (glu && lane >= 16)) continue;
#pragma unroll 1
        for (uint32_t local = 0; local < WARP_COLUMNS / 2; local += PARTS) {
            const uint32_t index = (warp_column + half * (WARP_COLUMNS / 2) + local) / PARTS;
            if (index >= tile.columns) break;
            const Column column = tile_column(p, tile, index);
            const auto value = [&](uint32_t r) {
                return (PARTS == 2 ? spill.columns[local][r] + spill.columns[local + 1][r] : spill.columns[local][r]) *
                       scale(column.vector);
            };
            store_result(p, tile, row, column, value(lane) + biases.x, glu ? value(lane + 16) + biases.y : 0.0f);
        }
    }
}
