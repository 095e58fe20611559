// Which rows and columns a block of a tile kernel takes, and how its results are finished.
//
// The columns are adjacent vectors of x, or with `groups` those that chose one expert. Only this file tells the two
// apart, so a kernel's main loop serves both.
#pragma once

#include "experts.cuh"
#include "matmul.cuh"

struct Tile {
    const MatmulJob& job;
    Batch batch;
    // Rows of the result. Those past the job's last don't count.
    uint32_t first_row, rows;
    uint32_t first_column, columns;
};

// For a kernel whose tiles are `height` rows of weights by up to `width` columns.
INLINE Tile my_tile(const MatmulParams& p, uint32_t height, uint32_t width) {
    uint32_t j = 0;
    while (j + 1 < p.job_count && blockIdx.y >= p.jobs[j + 1].first) ++j;
    const uint32_t rows = height >> (p.activation != FUNCTION_NONE), first = blockIdx.x * width;
    const MatmulJob& job = p.jobs[j];
    Tile tile = {job, my_batch(p), (blockIdx.y - job.first) * rows, rows, first, min(width, p.columns - first)};
    if (p.groups.tiles) {
        const ExpertTile group = at<const ExpertTile>(p.groups.tiles)[blockIdx.x];
        tile.batch.w2 = group.expert;
        tile.first_column = group.first;
        tile.columns = group.count;
    }
    return tile;
}

// Columns past the end repeat the last.
INLINE Column tile_column(const MatmulParams& p, const Tile& tile, uint32_t index) {
    const uint32_t column = tile.first_column + min(index, tile.columns - 1);
    if (!p.groups.tiles) return {tile.batch.index * p.columns + column, column, tile.batch.i2, 1.0f};
    const uint4 words = __ldg(at<const uint4>(p.groups.columns) + column);
    static_assert(sizeof(words) == sizeof(Column));
    return {words.x, words.y, words.z, __uint_as_float(words.w)};
}

// The number of a column's row in what an activations kernel wrote.
INLINE uint64_t tile_vector(const MatmulParams& p, const Tile& tile, uint32_t index) {
    return tile_column(p, tile, index).vector;
}

INLINE float* result_of(const Tile& tile, uint32_t row, const Column& column) {
    return at<float>(row_of(tile.job.out, column.i1, column.i2, tile.batch.i3)) + row;
}

// Whether the tile is left over, or is of experts that the card lacks. Their results are written here, as zeros.
INLINE bool ends_early(const MatmulParams& p, const Tile& tile) {
    if (tile.batch.w2 != NO_ROW) return false;
    const uint32_t row = tile.first_row + threadIdx.x;
    if (threadIdx.x < tile.rows && row < tile.job.rows) {
#pragma unroll 1
        for (uint32_t index = 0; index < tile.columns; ++index)
            *result_of(tile, row, tile_column(p, tile, index)) = 0.0f;
    }
    return true;
}

// The expert's biases for a row and for its up row.
INLINE float2 biases_of(const MatmulParams& p, const Tile& tile, uint32_t row) {
    const auto bias = [&](const Rows& rows) {
        return row < tile.job.rows ? bias_of(rows, tile.batch.w2, row) : 0.0f;
    };
    return {bias(p.groups.biases[0]), bias(p.groups.biases[1])};
}

// `up` counts only for a gated product.
INLINE void store_result(const MatmulParams& p, const Tile& tile, uint32_t row, const Column& column, float value,
                         float up) {
    const bool is_late = p.groups.late_activation != FUNCTION_NONE;
    if (is_late) {
        up = value;
        value = *result_of(tile, row, column);
    }
    const uint32_t activation = is_late ? p.groups.late_activation : p.activation;
    if (activation != FUNCTION_NONE) value = glu(activation, value, up);
    store_product(tile.job, row, column.i1, {0, column.i2, tile.batch.i3}, value * column.share);
}
