// The fast kernels for prompts: tiles of 128 rows by 256 adjacent vectors, so that rounding a weight pays for many.
//
// Two teams of four warps each take 128 of the vectors, and each round half of the rows. Between two barriers the first
// team multiplies and then rounds, and the second rounds and then multiplies. So one always has the tensor cores.
#include "matmul_fast.cuh"

constexpr uint32_t TEAM_THREADS = WIDE_TILE_THREADS / 2, TEAM_COLUMNS = WIDE_TILE_COLUMNS / 2;

struct Shared {
    RowStep rows[2];
    ColumnStep<TEAM_COLUMNS> columns[2];
};
static_assert(sizeof(Shared) == WIDE_TILE_BYTES && sizeof(Shared::rows) >= WIDE_TILE_THREADS / WARP * sizeof(Spill));
extern __shared__ uint4 shared_pieces[];

// A barrier for team ALONE by itself, at which the other team waits for both.
template <uint32_t ALONE> INLINE void meet(uint32_t team) {
    if (team == ALONE) asm volatile("barrier.sync %0, %1;" ::"n"(1 + ALONE), "n"(TEAM_THREADS) : "memory");
    else asm volatile("barrier.sync 3, %0;" ::"n"(2 * TEAM_THREADS) : "memory");
}

template <class Format> INLINE void matmul_wide(const MatmulParams& p) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_pieces);
    // There is one matrix of vectors, and there are no experts. Knowing that frees registers.
    __builtin_assume(!p.groups.tiles);
    Tile tile = my_tile(p, TILE_ROWS, WIDE_TILE_COLUMNS);
    tile.batch = {};
    const Steps steps = my_steps(p, (p.len + STEP_LEN - 1) / STEP_LEN);
    // The shuffle tells the compiler that all lanes agree, and so branch together.
    const uint32_t warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const uint32_t team = warp / 4, row_warp = warp & 2, warp_column = warp % 2 * WARP_COLUMNS;
    const uint32_t member = threadIdx.x % TEAM_THREADS, row = threadIdx.x / 2;
    const int team_columns = tile.columns - team * TEAM_COLUMNS;
    const StepReader reader(row_warp, warp_column, team_columns - warp_column);
    ColumnStep<TEAM_COLUMNS>& columns = shared.columns[team];

    // A warp copies 32 vectors, four at a time. to_int8_steps has padded them to whole teams.
    const uint32_t column = member / WARP * WARP + member % WARP / 8;
    const uint32_t piece = kept(column * ROW_PIECES + member % 8), slot = kept(columns.slot(member));
    const uint64_t first = static_cast<uint64_t>(steps.first) * p.vectors + tile.first_column + team * TEAM_COLUMNS;
    uint64_t codes = p.codes + (first + column) * STEP_LEN + member % 8 * 16;
    uint64_t scales = p.scales + (first + member) * sizeof(StepScales);

    RowRounder<Format, 2, 2 * SPAN<Format>> rounder(p, tile_row(p, tile, row));
    WarpTile products[2] = {};
    if (threadIdx.x < 2) shared.rows[threadIdx.x].prepare();
    rounder.fetch(steps.first);
#pragma unroll 1
    for (uint32_t rounded = steps.first; rounded <= steps.end; ++rounded) {
        // The second team multiplies a step behind.
        const uint32_t step = rounded - team;
        const bool has_step = step - steps.first < steps.end - steps.first;
        if (has_step && team_columns > 0) {
#pragma unroll
            for (uint32_t i = 0; i < WARP; i += 4)
                copy_async(&columns.codes[piece + i * ROW_PIECES], codes + i * STEP_LEN);
            columns.copy_scales<Format>(slot, scales);
            codes += static_cast<uint64_t>(p.vectors) * STEP_LEN;
            scales += static_cast<uint64_t>(p.vectors) * sizeof(StepScales);
        }
        end_copies();
        if (rounded < steps.end) {
            shared.rows[rounded % 2].fill(row, rounder, rounded);
            if (rounded + 1 < steps.end) rounder.fetch(rounded + 1);
        }
        wait_for_copies<0>();
        meet<1>(team);
        if (has_step && reader.count > 0) reader.add<Format>(products, shared.rows[step % 2], columns);
        meet<0>(team);
    }
    finish_tile<1, WIDE_TILE_COLUMNS>(p, tile, products, reinterpret_cast<Spill*>(shared.rows)[warp], row_warp,
                                      team * TEAM_COLUMNS + warp_column, Unscaled());
}

#define WIDE(Format, name)                                                                         \
    KERNEL __launch_bounds__(WIDE_TILE_THREADS, 1) void matmul_fast_##name(const MatmulParams p) { \
        matmul_wide<Format>(p);                                                                    \
    }
EACH_SMALL_FORMAT(WIDE)
