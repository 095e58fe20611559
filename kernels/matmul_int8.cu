// Packed block formats times many vectors: the prefill kernels.
//
// A step unpacks 128 values of each row to int8 in shared memory, while the next step's loads are in flight.
// Each group of 32 is then one integer product, on tensor cores from compute capability 8.0 and by dp4a below.
#include "formats/all.cuh"
#include "quantize.cuh"
#include "tile.cuh"

constexpr uint32_t STEP_GROUPS = 4;
// One piece of padding keeps eight rows on different banks.
constexpr uint32_t ROW_PIECES = 2 * STEP_GROUPS + 1;

// Integer sums start from the bits of this float. Below 2^22 they then read as it plus the sum, with no conversion.
constexpr float BIAS = 12582912.0f;
constexpr int BIAS_BITS = 0x4b400000;

struct Step {
    uint4 weights[TILE_ROWS][ROW_PIECES];
    uint4 columns[INT8_TILE_COLUMNS][ROW_PIECES];
    // Each scale comes with its offset: for the whole group, or for each half.
    float2 weight_scales[STEP_GROUPS][2][TILE_ROWS + 2];
    // The scale, the sum, and the scale times -BIAS.
    float4 column_scales[STEP_GROUPS][INT8_TILE_COLUMNS + 1];
};

// The operands of one group's product, for 16 rows and for 16 columns. multiply<FIRST, END> adds the products of
// halves FIRST to END of the group, for the eight columns `n`.
#if __CUDA_ARCH__ >= 800
struct RowCodes {
    uint32_t words[4];
    INLINE void load(const uint4 (*rows)[ROW_PIECES], uint32_t g) {
        load_matrices(words, &rows[a_row()][2 * g + a_piece()]);
    }
};

struct ColumnCodes {
    uint32_t words[4];
    INLINE void load(const uint4 (*rows)[ROW_PIECES], uint32_t g) {
        load_matrices(words, &rows[b_row()][2 * g + b_piece()]);
    }
};

template <int FIRST, int END> INLINE void multiply(int (&c)[4], const RowCodes& a, const ColumnCodes& b, int n) {
    if constexpr (END - FIRST == 2) {
        asm volatile(
            "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[2 * n]),
              "r"(b.words[2 * n + 1]));
    } else {
        asm volatile(
            "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(a.words[2 * FIRST]), "r"(a.words[2 * FIRST + 1]), "r"(b.words[2 * n + FIRST]));
    }
}
#else
struct RowCodes {
    uint32_t words[2][8];
    INLINE void load(const uint4 (*rows)[ROW_PIECES], uint32_t g) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint4 piece = rows[threadIdx.x % WARP / 4 + i / 2 * 8][2 * g + i % 2];
#pragma unroll
            for (int j = 0; j < 4; ++j) words[i / 2][i % 2 * 4 + j] = word(piece, j);
        }
    }
};

struct ColumnCodes {
    uint4 pieces[4][2];
    INLINE void load(const uint4 (*rows)[ROW_PIECES], uint32_t g) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
            pieces[i / 2][i % 2] = rows[i / 4 * 8 + threadIdx.x % 4 * 2 + i / 2 % 2][2 * g + i % 2];
    }
};

template <int FIRST, int END> INLINE void multiply(int (&c)[4], const RowCodes& a, const ColumnCodes& b, int n) {
#pragma unroll
    for (int i = 4 * FIRST; i < 4 * END; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
            c[j] = dot_signed(a.words[j / 2][i], word(b.pieces[2 * n + j % 2][i / 4], i % 4), c[j]);
    }
}
#endif

// Adds one scale's worth of products, for 32 rows by the eight columns `n`.
template <class Format, int FIRST, int END>
INLINE void add_scaled(float (&first)[4], float (&second)[4], const RowCodes (&a)[2], const float2 (&rows)[4],
                       const ColumnCodes& b, int n, const float4 (&columns)[2]) {
    float sums[2] = {columns[0].y, columns[1].y};
    if constexpr (Format::HAS_OFFSET && Format::HALVES) {
        RowCodes ones;
        memset(&ones, 1, sizeof(ones));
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
    RowCodes a[2];
    a[0].load(step.weights + first_row, g);
    a[1].load(step.weights + first_row + 16, g);
    float2 rows[2][4];
#pragma unroll
    for (int i = 0; i < (Format::HALVES ? 8 : 4); ++i)
        rows[i / 4][i % 4] = step.weight_scales[g][i / 4][first_row + i % 4 * 8 + lane / 4];
#pragma unroll
    for (int sixteen = 0; sixteen < 4; ++sixteen) {
        if (sixteen > 0 && 16 * sixteen >= columns) break;
        ColumnCodes b;
        b.load(step.columns + 16 * sixteen, g);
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
            weights[pass] =
                Format::load({rows[pass], units, p.type}, min(first_group / GROUPS + threadIdx.x % UNITS, units - 1));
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
    const uint32_t groups = p.len / GROUP_LEN;
    Loader<Format> loader(p, tile);
    WarpTile products = {};
    loader.fetch(p, 0);
#pragma unroll 1
    for (uint32_t first = 0; first < groups; first += STEP_GROUPS) {
        loader.stage(shared.step, first);
        __syncthreads();
        if (first + STEP_GROUPS < groups) loader.fetch(p, first + STEP_GROUPS);
#pragma unroll 1
        for (uint32_t g = 0; g < min(STEP_GROUPS, groups - first); ++g) {
            add_group<Format>(products, shared.step, g, tile.columns);
        }
        __syncthreads();
    }
    const uint32_t warp = threadIdx.x / WARP;
    store_tile<1>(p, tile, products, shared.spills[warp], warp, 0, [](uint32_t) { return 1.0f; });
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
