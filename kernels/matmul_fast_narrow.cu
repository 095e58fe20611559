// The fast kernels with tiles of 128 rows by up to 64 vectors: for small batches, for experts, and for 7.5, whose
// shared memory has no room for more.
//
// A block takes turns at rounding a step, a row to a thread, and at multiplying it. Two blocks share a multiprocessor,
// so one has the tensor cores while the other rounds.
#include "matmul_fast.cuh"

static_assert(INT8_TILE_THREADS == TILE_ROWS && sizeof(RowStep) >= INT8_TILE_THREADS / WARP * sizeof(Spill));

__shared__ RowStep rows;
__shared__ ColumnStep<INT8_TILE_COLUMNS> columns;

template <class Format> INLINE void matmul_narrow(const MatmulParams& p) {
    constexpr uint32_t PASSES = INT8_TILE_COLUMNS / 16;
    const Tile tile = my_tile(p, TILE_ROWS, INT8_TILE_COLUMNS);
    if (ends_early(p, tile)) return;
    const Steps steps = my_steps(p, (p.len + STEP_LEN - 1) / STEP_LEN);

    // A thread copies a piece of one vector in every 16, and the scales of one.
    uint32_t vectors[PASSES];
#pragma unroll
    for (uint32_t i = 0; i < PASSES; ++i) vectors[i] = tile_vector(p, tile, 16 * i + threadIdx.x / 8);
    const uint32_t scaled = tile_vector(p, tile, threadIdx.x);

    const uint32_t warp = threadIdx.x / WARP;
    const StepReader reader(warp, 0, tile.columns);
    RowRounder<Format, 1, 2 * SPAN<Format>> rounder(p, tile_row(p, tile, threadIdx.x));
    WarpTile products[1] = {};
    if (threadIdx.x == 0) rows.prepare();
    rounder.fetch(steps.first);
#pragma unroll 1
    for (uint32_t step = steps.first; step < steps.end; ++step) {
        const uint64_t first = static_cast<uint64_t>(step) * p.vectors;
#pragma unroll
        for (uint32_t i = 0; i < PASSES; ++i) {
            if (i > 0 && 16 * i >= tile.columns) break;
            copy_async(&columns.codes[(16 * i + threadIdx.x / 8) * ROW_PIECES + threadIdx.x % 8],
                       p.codes + (first + vectors[i]) * STEP_LEN + threadIdx.x % 8 * 16);
        }
        if (threadIdx.x < INT8_TILE_COLUMNS)
            columns.copy_scales<Format>(columns.slot(threadIdx.x), p.scales + (first + scaled) * sizeof(StepScales));
        end_copies();
        rows.fill(threadIdx.x, rounder, step);
        if (step + 1 < steps.end) rounder.fetch(step + 1);
        wait_for_copies<0>();
        __syncthreads();
        reader.add<Format>(products, rows, columns);
        __syncthreads();
    }
    finish_tile<1, INT8_TILE_COLUMNS>(p, tile, products, reinterpret_cast<Spill*>(&rows)[warp], warp, 0, Unscaled());
}

#define NARROW(Format, name)                                                                              \
    KERNEL __launch_bounds__(INT8_TILE_THREADS, 2) void matmul_fast_narrow_##name(const MatmulParams p) { \
        matmul_narrow<Format>(p);                                                                         \
    }
EACH_SMALL_FORMAT(NARROW)
