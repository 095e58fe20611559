// What the tensor-core matmuls share. A block takes TILE_ROWS rows of weights, and each warp 32 of them by 64
// columns. For a gated product a warp's rows are 16 of the gate and the same 16 of up.
#pragma once

#include "matmul.cuh"
#include "mma.cuh"

constexpr uint32_t WARP_COLUMNS = 64;

// Row `m` of two and column `n` of eight, each laid out as an mma's `c`.
struct WarpTile {
    float sums[2][8][4];
};

// Where row `local` of this block's tile is. Rows past the end repeat the last.
INLINE uint64_t tile_row(const MatmulParams& p, const MatmulJob& job, const Batch& batch, uint32_t local) {
    const uint32_t tile = blockIdx.y - job.first;
    if (p.activation == FUNCTION_NONE)
        return weight_row(job.weights, min(tile * TILE_ROWS + local, job.rows - 1), batch);
    const uint32_t row = min(tile * (TILE_ROWS / 2) + local / 32 * 16 + local % 16, job.rows - 1);
    return local & 16 ? weight_row(job.up, row, batch) : weight_row(job.weights, row, batch);
}

// One warp's half of a tile on its way out. The padding keeps the writes on different banks.
struct Spill {
    float columns[WARP_COLUMNS / 2][36];
};

// Stores a warp's tile by way of shared memory, so that lanes write adjacent rows and the code stays small.
// A column of the result is the sum of PARTS adjacent ones of the tile, times scale(column).
template <uint32_t PARTS, class Scale>
INLINE void store_tile(const MatmulParams& p, const MatmulJob& job, const Batch& batch, const WarpTile& tile,
                       Spill& spill, uint32_t row_warp, uint32_t first_column, Scale scale) {
    const uint32_t lane = threadIdx.x % WARP;
    const bool glu = p.activation != FUNCTION_NONE;
    const uint32_t row = (((blockIdx.y - job.first) * TILE_ROWS + row_warp * 32) >> glu) + lane;
#pragma unroll 1
    for (uint32_t half = 0; half < 2; ++half) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            const int m = i / 16, n = i / 4 % 4, c = i % 4;
            spill.columns[8 * n + lane % 4 * 2 + c % 2][16 * m + c / 2 * 8 + lane / 4] =
                half == 0 ? tile.sums[m][n][c] : tile.sums[m][n + 4][c];
        }
        __syncwarp();
        if (row >= job.rows || (glu && lane >= 16)) continue;
#pragma unroll 1
        for (uint32_t local = 0; local < WARP_COLUMNS / 2; local += PARTS) {
            const uint32_t column = (first_column + half * (WARP_COLUMNS / 2) + local) / PARTS;
            if (column >= p.columns) break;
            const auto value = [&](uint32_t r) {
                return (PARTS == 2 ? spill.columns[local][r] + spill.columns[local + 1][r] : spill.columns[local][r]) *
                       scale(column);
            };
            store_product(job, row, column, batch,
                          glu ? ::glu(p.activation, value(lane), value(lane + 16)) : value(lane));
        }
    }
}
