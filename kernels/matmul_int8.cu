// Block formats times many vectors, with the weights as they are: the exact tile kernels.
//
// A step unpacks 128 values of each row to int8 in shared memory, while the next step's loads are in flight.
// Each group of 32 is then one integer product on tensor cores, with scales of its own.
#include "formats/all.cuh"
#include "tile_int8.cuh"

struct Step {
    uint4 weights[TILE_ROWS][ROW_PIECES];
    uint4 columns[INT8_TILE_COLUMNS][ROW_PIECES];
    // Each scale comes with its offset: for the whole group, or for each half.
    float2 weight_scales[STEP_GROUPS][2][TILE_ROWS + 2];
    // The scale, the sum, and the scale times -BIAS.
    float4 column_scales[STEP_GROUPS][INT8_TILE_COLUMNS + 1];
};

// Adds the products of halves FIRST to END of a group, for 16 rows and eight of 16 columns.
template <int FIRST, int END> INLINE void multiply(int (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], int n) {
    if constexpr (END - FIRST == 2) mma_int8<true>(c, a, b[2 * n], b[2 * n + 1]);
    else mma_half_int8<true>(c, a[2 * FIRST], a[2 * FIRST + 1], b[2 * n + FIRST]);
}

// Adds one scale's worth of products, for 32 rows by the eight columns `n`.
template <class Format, int FIRST, int END>
INLINE void add_scaled(float (&first)[4], float (&second)[4], const uint32_t (&a)[2][4], const float2 (&rows)[4],
                       const uint32_t (&b)[4], int n, const float4 (&columns)[2]) {
    float sums[2] = {columns[0].y, columns[1].y};
    if constexpr (Format::HAS_OFFSET && Format::HALVES) {
        const uint32_t ones[4] = {EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE};
        int totals[4] = {};
        multiply<FIRST, END>(totals, ones, b, n);
        sums[0] = totals[0] * columns[0].x;
        sums[1] = totals[1] * columns[1].x;
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
        int dots[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
        multiply<FIRST, END>(dots, a[m], b, n);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            float& sum = m == 0 ? first[c] : second[c];
            const float2 row = rows[2 * m + c / 2];
            sum = fmaf(fmaf(__int_as_float(dots[c]), columns[c % 2].x, columns[c % 2].z), row.x, sum);
            if constexpr (Format::HAS_OFFSET) sum = fmaf(row.y, sums[c % 2], sum);
        }
    }
}

template <class Format> INLINE void add_group(WarpTile& tile, const Step& step, uint32_t g, uint32_t columns) {
    const uint32_t first_row = threadIdx.x / WARP * 32, lane = threadIdx.x % WARP;
    uint32_t a[2][4];
#pragma unroll
    for (int m = 0; m < 2; ++m) load_matrices(a[m], &step.weights[first_row + 16 * m + a_row()][2 * g + a_piece()]);
    float2 rows[2][4];
#pragma unroll
    for (int i = 0; i < (Format::HALVES ? 8 : 4); ++i)
        rows[i / 4][i % 4] = step.weight_scales[g][i / 4][first_row + i % 4 * 8 + lane / 4];
#pragma unroll
    for (int sixteen = 0; sixteen < 4; ++sixteen) {
        if (sixteen > 0 && 16 * sixteen >= columns) break;
        uint32_t b[4];
        load_matrices(b, &step.columns[16 * sixteen + b_row()][2 * g + b_piece()]);
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            const float4* pair = &step.column_scales[g][16 * sixteen + 8 * n + lane % 4 * 2];
            const float4 scales[2] = {pair[0], pair[1]};
            auto &first = tile.sums[0][2 * sixteen + n], &second = tile.sums[1][2 * sixteen + n];
            add_scaled<Format, 0, Format::HALVES ? 1 : 2>(first, second, a, rows[0], b, n, scales);
            if constexpr (Format::HALVES) add_scaled<Format, 1, 2>(first, second, a, rows[1], b, n, scales);
        }
    }
}

// One thread's share of a step, between global and shared memory. Past a row's end it repeats the last
// unit or group, which no product then reads.
template <class Format> struct Loader {
    static constexpr uint32_t GROUPS = Format::UNIT_GROUPS, UNITS = STEP_GROUPS / GROUPS;

    uint64_t rows[UNITS];
    uint64_t first_groups[2];
    typename Format::Unit weights[UNITS];
    uint4 codes[2][2];
    float2 scales[2];

    static INLINE uint32_t row(int pass) { return pass * (TILE_ROWS / UNITS) + threadIdx.x / UNITS; }
    static INLINE uint32_t column(int pass) { return pass * (INT8_TILE_COLUMNS / 2) + threadIdx.x / STEP_GROUPS; }

    INLINE Loader(const MatmulParams& p, const Tile& tile) {
#pragma unroll
        for (int pass = 0; pass < UNITS; ++pass) rows[pass] = tile_row(p, tile, row(pass));
#pragma unroll
        for (int pass = 0; pass < 2; ++pass)
            first_groups[pass] = tile_vector(p, tile, column(pass)) * (p.len / GROUP_LEN);
    }

    INLINE void fetch(const MatmulParams& p, uint32_t first_group) {
        const uint32_t groups = p.len / GROUP_LEN, units = groups / GROUPS;
#pragma unroll
        for (int pass = 0; pass < UNITS; ++pass) {
            weights[pass] = Format::load({rows[pass], units, p.type, true},
                                         min(first_group / GROUPS + threadIdx.x % UNITS, units - 1));
        }
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            const uint64_t group = first_groups[pass] + min(first_group + threadIdx.x % STEP_GROUPS, groups - 1);
            codes[pass][0] = __ldg(at<const uint4>(p.codes) + 2 * group);
            codes[pass][1] = __ldg(at<const uint4>(p.codes) + 2 * group + 1);
            scales[pass] = __ldg(at<const float2>(p.scales) + group);
        }
    }

    INLINE void stage(Step& step, uint32_t first_group) const {
#pragma unroll
        for (int i = 0; i < STEP_GROUPS; ++i) {
            const int pass = i / GROUPS;
            const uint32_t unit = threadIdx.x % UNITS, g = unit * GROUPS + i % GROUPS;
            const Group group =
                with_signed_codes<Format>(Format::unpack(weights[pass], first_group / GROUPS + unit, i % GROUPS));
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const uint32_t* words = group.codes + 4 * h;
                step.weights[row(pass)][2 * g + h] = {words[0], words[1], words[2], words[3]};
                if (h == 0 || Format::HALVES) step.weight_scales[g][h][row(pass)] = {group.scale[h], group.offset[h]};
            }
        }
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            const uint32_t g = threadIdx.x % STEP_GROUPS;
            step.columns[column(pass)][2 * g] = codes[pass][0];
            step.columns[column(pass)][2 * g + 1] = codes[pass][1];
            // BIAS is 3 * 2^22, so its product with a scale of 22 bits is exact, and cancels exactly.
            const float scale = __uint_as_float(__float_as_uint(scales[pass].x) & ~3u);
            step.column_scales[g][column(pass)] = {scale, scales[pass].y, -BIAS * scale, 0.0f};
        }
    }
};

__shared__ union {
    Step step;
    Spill spills[INT8_TILE_THREADS / WARP];
} shared;

template <class Format> INLINE void matmul_int8(const MatmulParams& p) {
    const Tile tile = my_tile(p, TILE_ROWS, INT8_TILE_COLUMNS);
    if (ends_early(p, tile)) return;
    const Steps steps = my_steps(p, (p.len + STEP_LEN - 1) / STEP_LEN);
    const uint32_t groups = min(p.len / GROUP_LEN, steps.end * STEP_GROUPS);
    Loader<Format> loader(p, tile);
    WarpTile products[1] = {};
    loader.fetch(p, steps.first * STEP_GROUPS);
#pragma unroll 1
    for (uint32_t first = steps.first * STEP_GROUPS; first < groups; first += STEP_GROUPS) {
        loader.stage(shared.step, first);
        __syncthreads();
        if (first + STEP_GROUPS < groups) loader.fetch(p, first + STEP_GROUPS);
#pragma unroll 1
        for (uint32_t g = 0; g < min(STEP_GROUPS, groups - first); ++g) {
            add_group<Format>(products[0], shared.step, g, tile.columns);
        }
        __syncthreads();
    }
    const uint32_t warp = threadIdx.x / WARP;
    finish_tile<1, INT8_TILE_COLUMNS>(p, tile, products, shared.spills[warp], warp, 0, Unscaled());
}

#define MATMUL(Format, name) \
    KERNEL __launch_bounds__(INT8_TILE_THREADS, 2) void matmul_##name(const MatmulParams p) { matmul_int8<Format>(p); }
EACH_FORMAT(MATMUL)

// Experts that come from main memory keep ggml's layout. Their upload takes longer than their product, so one kernel
// serves every format. It loads nothing ahead, which saves registers, and calls one copy of the code that decodes.
struct Uploaded : Unpacked {
    struct Unit {
        PackedRow row;
        uint32_t unit;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) { return {row, unit}; }

    static __device__ __noinline__ Group unpack(Unit place, uint32_t, int) {
        return Unpacked::load(place.row, place.unit);
    }
};
MATMUL(Uploaded, unpacked)
