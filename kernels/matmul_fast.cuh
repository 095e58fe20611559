// Block formats of up to 6 bits times many vectors, with the weights rounded to one scale for 128 values.
//
// The exact kernel spends 12 or 16 float instructions on the scales of each tensor-core product. Here a vector has a
// scale for 64 values, so that is 3. For q6_k both runs are half as long, and it is 6.
#pragma once

#include "round_weights.cuh"

// The groups of a vector that share a scale. A run of weights has two such spans. q6_k has so little error of its own
// that longer ones would show. launch/matmul/tiles.rs agrees.
template <class Format> constexpr uint32_t SPAN = 2;
template <> constexpr uint32_t SPAN<Q6_K> = 1;

INLINE float part(const float4& four, int i) { return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w; }

// The same value, which ptxas then keeps in a register. What follows from a thread's index, it works out anew each
// step.
INLINE uint32_t kept(uint32_t value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

// A step of a tile's rows, in shared memory.
struct RowStep {
    uint4 codes[TILE_ROWS * ROW_PIECES];
    // By run. One load gives a thread those of its rows g, g + 8, g + 16 and g + 24 of 32.
    float4 scales[2][TILE_ROWS / 4];
    // BIAS_BITS four times. Were they a literal, ptxas would copy them to new registers for every product.
    int4 start;

    INLINE void prepare() { start = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS}; }

    template <class Rounder> INLINE void fill(uint32_t row, const Rounder& rounder, uint32_t step) {
        rounder.round(step, codes + row * ROW_PIECES, [&](uint32_t run, float scale) {
            reinterpret_cast<float*>(&scales[run][row / 32 * 8 + row % 8])[row / 8 % 4] = scale;
        });
    }
};

// A step of WIDTH vectors.
template <uint32_t WIDTH> struct ColumnStep {
    uint4 codes[WIDTH * ROW_PIECES];
    // One load gives a thread those of its columns 2t, 2t + 1, 2t + 8 and 2t + 9 of 16.
    float4 scales[STEP_GROUPS][WIDTH / 4], corrections[2][WIDTH / 4];

    static INLINE uint32_t slot(uint32_t column) {
        return column / 16 * 16 + column / 2 % 4 * 4 + column / 8 % 2 * 2 + column % 2;
    }

    // Starts copying a column's StepScales to its slot.
    template <class Format> INLINE void copy_scales(uint32_t slot, uint64_t from) {
        const auto place = [&](float4* factors) { return reinterpret_cast<float*>(factors) + slot; };
#pragma unroll
        for (uint32_t i = 0; i < STEP_GROUPS / SPAN<Format>; ++i) {
            copy_async(place(scales[i]), from + 4 * i);
            if (i % 2 == 0) copy_async(place(corrections[i / 2]), from + offsetof(StepScales, corrections) + 2 * i);
        }
    }
};

// Where a thread reads a step, for a warp of one or two times 32 rows by up to 64 columns.
struct StepReader {
    uint32_t row_piece, column_piece, row_four, column_four;
    // The columns that the warp has.
    int count;

    INLINE StepReader(uint32_t row_warp, uint32_t warp_column, int count)
        : row_piece(kept((32 * row_warp + a_row()) * ROW_PIECES + a_piece())),
          column_piece(kept((warp_column + threadIdx.x % 8) * ROW_PIECES + threadIdx.x % WARP / 8)),
          row_four(kept(row_warp * 8 + threadIdx.x % WARP / 4)), column_four(kept(warp_column / 4 + threadIdx.x % 4)),
          count(count) {}

    template <class Format, int COUNT, uint32_t WIDTH>
    INLINE void add(WarpTile (&tiles)[COUNT], const RowStep& rows, const ColumnStep<WIDTH>& columns) const {
        const int4 start = rows.start;
#pragma unroll
        for (int i = 0; i < COUNT * 2 / SPAN<Format>; ++i)
            add_run<SPAN<Format>>(tiles[i % COUNT], i % COUNT, i / COUNT, start, rows, columns);
    }

    template <int SPAN, uint32_t WIDTH>
    INLINE void add_run(WarpTile& tile, int t, int run, const int4& start, const RowStep& rows,
                        const ColumnStep<WIDTH>& columns) const {
        constexpr int RUN = 2 * SPAN;
        const auto piece = [&](const uint4* first, int row, int g) {
            return first + (row * ROW_PIECES + 2 * (run * RUN + g));
        };
        uint32_t a[2][RUN][4];
#pragma unroll
        for (int i = 0; i < 2 * RUN; ++i)
            load_matrices(a[i / RUN][i % RUN], piece(rows.codes + row_piece, 32 * t + i / RUN * 16, i % RUN));
        const float4 row_scales = rows.scales[run][row_four + 8 * t];
#pragma unroll
        for (int n = 0; n < 8; ++n) {
            // This also cuts the code into pieces of eight products. ptxas would start more than it has registers for.
            if (n > 0 && n * RUN % 4 == 0 && 8 * n >= count) break;
            uint32_t b[SPAN][4];
#pragma unroll
            for (int i = 0; i < SPAN; ++i) load_matrices(b[i], piece(columns.codes + column_piece, 8 * n, 2 * i));
            const uint32_t four = column_four + n / 2 * 4;
            const float4 corrections = columns.corrections[run][four];
            const float4 scales[2] = {columns.scales[2 * run][four], columns.scales[2 * run + 1][four]};
#pragma unroll
            for (int m = 0; m < 2; ++m) {
                int dots[2][4] = {{start.x, start.y, start.z, start.w}, {start.x, start.y, start.z, start.w}};
#pragma unroll
                for (int g = 0; g < RUN; ++g)
                    mma_int8<false>(dots[g / SPAN], a[m][g], b[g / 2][g % 2 * 2], b[g / 2][g % 2 * 2 + 1]);
#pragma unroll
                for (int c = 0; c < 4; ++c) {
                    const int column = n % 2 * 2 + c % 2;
                    float sum = fmaf(__int_as_float(dots[0][c]), part(scales[0], column), part(corrections, column));
                    sum = fmaf(__int_as_float(dots[1][c]), part(scales[1], column), sum);
                    tile.sums[m][n][c] = fmaf(sum, part(row_scales, 2 * m + c / 2), tile.sums[m][n][c]);
                }
            }
        }
    }
};
