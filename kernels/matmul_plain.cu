// Float or FP8 weights of any length and alignment times f32 vectors, in f32 throughout and without tensor cores.
// For a gated product the lower half of a tile's rows are the gate's, and the upper half up's.
#include "formats/fp8.cuh"
#include "tile_share.cuh"

constexpr uint32_t STEP = 16, SIDE = 16, EACH = PLAIN_TILE / SIDE;
static_assert(SIDE * SIDE == PLAIN_TILE_THREADS && STEP == SIDE);

INLINE float weight_value(const MatmulParams& p, uint64_t row, uint64_t k) {
    if (p.type <= TYPE_BF16) return load_float(p.type, row + k * (p.type == TYPE_F32 ? 4 : 2));
    return fp8_value(p.type, p.packed, row, p.len, k);
}

KERNEL __launch_bounds__(PLAIN_TILE_THREADS, 2) void matmul_plain(const MatmulParams p) {
    // A thread's four rows or columns are SIDE apart in the tile, and side by side here.
    __shared__ float4 weights[STEP][SIDE + 1], vectors[STEP][SIDE + 1];
    const Tile tile = my_tile(p, PLAIN_TILE, PLAIN_TILE);
    if (ends_early(p, tile)) return;
    const MatmulJob& job = tile.job;
    const bool glu = p.activation != FUNCTION_NONE;
    const uint32_t low = threadIdx.x % SIDE, high = threadIdx.x / SIDE;

    uint64_t weight_rows[EACH], vector_rows[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const uint32_t row = min(tile.first_row + (glu ? i % 2 : i) * SIDE + high, job.rows - 1);
        weight_rows[i] = weight_row(glu && i >= 2 ? job.up : job.weights, row, tile.batch);
        const Column column = tile_column(p, tile, i * SIDE + high);
        vector_rows[i] = row_of(p.x, column.i1, column.i2, tile.batch.i3);
    }

    float sums[EACH][EACH] = {};
#pragma unroll 1
    for (uint32_t first = 0; first < p.len; first += STEP) {
        float w[EACH] = {}, x[EACH] = {};
        if (first + low < p.len) {
#pragma unroll
            for (int i = 0; i < EACH; ++i) {
                w[i] = weight_value(p, weight_rows[i], first + low);
                x[i] = at<const float>(vector_rows[i])[first + low];
            }
        }
        __syncthreads();
        weights[low][high] = {w[0], w[1], w[2], w[3]};
        vectors[low][high] = {x[0], x[1], x[2], x[3]};
        __syncthreads();
        if (high >= tile.columns) continue;
#pragma unroll
        for (int k = 0; k < STEP; ++k) {
            const float4 a = weights[k][low], b = vectors[k][high];
            const float rows[EACH] = {a.x, a.y, a.z, a.w}, columns[EACH] = {b.x, b.y, b.z, b.w};
#pragma unroll
            for (int i = 0; i < EACH * EACH; ++i) sums[i / EACH][i % EACH] += rows[i / EACH] * columns[i % EACH];
        }
    }

    const uint32_t row = tile.first_row + low;
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
        if (row >= job.rows || n * SIDE + high >= tile.columns) return;
        float values[EACH];
#pragma unroll
        for (int m = 0; m < EACH; ++m)
            values[m] = sums[m][n] + tile_bias(p, tile, glu && m >= 2, row + SIDE * (glu ? m % 2 : m));
        Destination(tile, tile_column(p, tile, n * SIDE + high), row).store<SIDE>(p, values, job.rows - row);
    }
}
