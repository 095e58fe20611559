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

// The expert's bias for a row, or for its up row.
INLINE float tile_bias(const MatmulParams& p, const Tile& tile, bool is_up, uint32_t row) {
    return row < tile.job.rows ? bias_of(p.groups.biases[is_up], tile.batch.w2, row) : 0.0f;
}

// Where a column's results go, from one row on.
struct Destination {
    float* results;
    const float* addends[2];
    float share;

    INLINE Destination(const Tile& tile, const Column& column, uint32_t row)
        : results(result_of(tile, row, column)), share(column.share) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const Rows& rows = tile.job.addends[i];
            addends[i] = rows.data ? at<const float>(row_of(rows, column.i1, column.i2, tile.batch.i3)) + row : nullptr;
        }
    }

    // Four products, of rows that are APART, where `rows` are left. For a gated product, two and then their ups.
    template <uint32_t APART>
    INLINE void store(const MatmulParams& p, const float (&products)[4], uint32_t rows) const {
        const auto finish = [&](uint32_t offset, float value) {
            value *= share;
#pragma unroll
            for (const float* addend : addends) {
                if (addend) value = __fadd_rn(value, addend[offset]);
            }
            results[offset] = value;
        };
        const bool is_late = p.groups.late_activation != FUNCTION_NONE;
        if (!is_late && p.activation == FUNCTION_NONE) {
#pragma unroll
            for (uint32_t r = 0; r < 4; ++r) {
                if (r * APART < rows) finish(r * APART, products[r]);
            }
            return;
        }
        // A loop leaves one copy of the activations' code.
        float first = products[0], second = products[1], third = products[2], fourth = products[3];
#pragma unroll 1
        for (uint32_t offset = 0; offset < min(rows, is_late ? 4 * APART : 2 * APART); offset += APART) {
            const float gate = is_late ? results[offset] : first, up = is_late ? first : third;
            finish(offset, glu(is_late ? p.groups.late_activation : p.activation, gate, up));
            first = second, second = third, third = fourth;
        }
    }
};
