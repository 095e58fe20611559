// f16, bf16 and packed FP8 weights times many vectors, on tensor cores with f32 sums.
//
// An activations kernel has put the vectors in the weights' own format, so both sides are rows of bytes. They
// reach shared memory 64 at a time, two steps ahead of their use.
#include "tile.cuh"

constexpr uint32_t STAGES = 3, STEP_PIECES = 4;

// Rows have no padding. Permuting their pieces keeps eight rows on different banks.
struct Side {
    uint4 pieces[TILE_ROWS][STEP_PIECES];
    INLINE uint4* at(uint32_t row, uint32_t piece) { return &pieces[row][piece ^ (row / 2 % STEP_PIECES)]; }
};
static_assert(FLOAT_TILE_COLUMNS == TILE_ROWS);

__shared__ union {
    struct {
        Side weights, columns;
    } stages[STAGES];
    Spill spills[FLOAT_TILE_THREADS / WARP];
} shared;

// PARTS is the rows that each vector has become. BLOCK_SCALED formats have a scale on both sides for every 128.
struct F16 {
    static constexpr uint32_t PARTS = 1;
    static constexpr bool BLOCK_SCALED = false;
    static INLINE uint32_t pieces(uint32_t len) { return len / 8; }
    static INLINE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { mma_f16(c, a, b0, b1); }
    static INLINE float scale(const MatmulParams& p, uint64_t vector) { return at<const float>(p.scales)[vector]; }
};

#if __CUDA_ARCH__ >= 800
struct BF16 {
    static constexpr uint32_t PARTS = 2;
    static constexpr bool BLOCK_SCALED = false;
    static INLINE uint32_t pieces(uint32_t len) { return len / 8; }
    static INLINE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { mma_bf16(c, a, b0, b1); }
    static INLINE float scale(const MatmulParams&, uint64_t) { return 1.0f; }
};
#endif

struct FP8 {
    static constexpr uint32_t PARTS = 1;
    static constexpr bool BLOCK_SCALED = true;
    static INLINE uint32_t pieces(uint32_t len) { return packed_fp8_codes(len) / 16; }
    static INLINE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { mma_e4m3(c, a, b0, b1); }
    static INLINE float scale(const MatmulParams&, uint64_t) { return E4M3_MMA_SCALE; }
};

// The scales of one block, spread over a warp: those of row `lane`, and of columns `lane` and `lane` + 32.
struct BlockScales {
    float row, columns[2];
};

template <class Format>
INLINE void add_step(WarpTile& tile, Side& weights, Side& columns, uint32_t first_row, uint32_t first_column,
                     uint32_t columns_left, const BlockScales& scales) {
    const uint32_t lane = threadIdx.x % WARP;
    uint32_t a[2][2][4];
    float row_scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        load_matrices(a[i / 2][i % 2], weights.at(first_row + i / 2 * 16 + a_row(), i % 2 * 2 + a_piece()));
        if (Format::BLOCK_SCALED) row_scales[i] = __shfl_sync(ALL_LANES, scales.row, 8 * i + lane / 4);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
        if (n % 4 == 0 && 8 * n >= columns_left) break;
        uint32_t b[4];
        load_matrices(b, columns.at(first_column + 8 * n + lane % 8, lane / 8));
#pragma unroll
        for (int m = 0; m < 2; ++m) {
            float unscaled[4] = {};
            float (&sums)[4] = Format::BLOCK_SCALED ? unscaled : tile.sums[m][n];
            Format::mma(sums, a[m][0], b[0], b[1]);
            Format::mma(sums, a[m][1], b[2], b[3]);
            if constexpr (Format::BLOCK_SCALED) {
#pragma unroll
                for (int c = 0; c < 2; ++c) {
                    const float column_scale =
                        __shfl_sync(ALL_LANES, scales.columns[n / 4], n % 4 * 8 + lane % 4 * 2 + c);
                    tile.sums[m][n][c] += unscaled[c] * column_scale * row_scales[2 * m];
                    tile.sums[m][n][c + 2] += unscaled[c + 2] * column_scale * row_scales[2 * m + 1];
                }
            }
        }
    }
}

template <class Format> INLINE void matmul_float(const MatmulParams& p) {
    constexpr uint32_t PARTS = Format::PARTS;
    const Tile tile = my_tile(p, TILE_ROWS, FLOAT_TILE_COLUMNS / PARTS);
    if (ends_early(p, tile)) return;
    const uint32_t pieces = Format::pieces(p.len);
    const Steps steps = my_steps(p, (pieces + STEP_PIECES - 1) / STEP_PIECES);
    const auto vector = [&](uint32_t local) { return tile_vector(p, tile, local / PARTS) * PARTS + local % PARTS; };

    // A thread copies one piece of two rows of each side.
    const uint32_t my_piece = threadIdx.x % STEP_PIECES,
                   my_rows[2] = {threadIdx.x / STEP_PIECES, threadIdx.x / STEP_PIECES + 64};
    const uint64_t weight_rows[2] = {tile_row(p, tile, my_rows[0]), tile_row(p, tile, my_rows[1])};
    const uint64_t column_rows[2] = {p.codes + vector(my_rows[0]) * pieces * 16,
                                     p.codes + vector(my_rows[1]) * pieces * 16};
    const auto fetch = [&](uint32_t step) {
        auto& stage = shared.stages[step % STAGES];
        const uint64_t piece = step * STEP_PIECES + my_piece;
#pragma unroll
        for (int i = 0; i < 2 && step < steps.end; ++i) {
            uint4 *weights = stage.weights.at(my_rows[i], my_piece), *vectors = stage.columns.at(my_rows[i], my_piece);
            if (piece < pieces) {
                copy_async(weights, weight_rows[i] + 16 * piece);
                copy_async(vectors, column_rows[i] + 16 * piece);
            } else {
                *weights = *vectors = uint4{};
            }
        }
        end_copies();
    };

    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint32_t warp_row = warp % 4 * 32, warp_column = warp / 4 * WARP_COLUMNS;
    const uint32_t columns_left = tile.columns * PARTS - min(tile.columns * PARTS, warp_column);
    const uint64_t scaled_row = tile_row(p, tile, warp_row + lane);
    const uint64_t scaled_vectors[2] = {vector(warp_column + lane), vector(warp_column + WARP + lane)};
    const auto block_scales = [&](uint32_t step) -> BlockScales {
        if (!Format::BLOCK_SCALED) return {};
        const uint32_t blocks = (p.len + FP8_BLOCK_LEN - 1) / FP8_BLOCK_LEN, block = min(step / 2, blocks - 1);
        const float* scales = at<const float>(p.scales) + block;
        return {packed_fp8_scale(p.type, scaled_row, p.len, block),
                {__ldg(scales + scaled_vectors[0] * blocks), __ldg(scales + scaled_vectors[1] * blocks)}};
    };

    WarpTile products[1] = {};
    fetch(steps.first);
    fetch(steps.first + 1);
    BlockScales scales = block_scales(steps.first);
#pragma unroll 1
    for (uint32_t step = steps.first; step < steps.end; ++step) {
        wait_for_copies<1>();
        // After this barrier no warp still reads the stage that the next fetch overwrites.
        __syncthreads();
        fetch(step + 2);
        const BlockScales next = block_scales(step + 1);
        auto& stage = shared.stages[step % STAGES];
        add_step<Format>(products[0], stage.weights, stage.columns, warp_row, warp_column, columns_left, scales);
        scales = next;
    }
    wait_for_copies<0>();
    __syncthreads();
    finish_tile<PARTS, FLOAT_TILE_COLUMNS>(p, tile, products, shared.spills[warp], warp % 4, warp_column,
                                           [&](uint32_t vector) { return Format::scale(p, vector); });
}

KERNEL __launch_bounds__(FLOAT_TILE_THREADS, 2) void matmul_f16(const MatmulParams p) { matmul_float<F16>(p); }
KERNEL __launch_bounds__(FLOAT_TILE_THREADS, 1) void matmul_fp8(const MatmulParams p) { matmul_float<FP8>(p); }
#if __CUDA_ARCH__ >= 800
KERNEL __launch_bounds__(FLOAT_TILE_THREADS, 2) void matmul_bf16(const MatmulParams p) { matmul_float<BF16>(p); }
#endif
