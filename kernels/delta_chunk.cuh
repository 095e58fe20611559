// The delta rule for a chunk of 16 tokens, as matrix products.
//
// Let S be the state before a run of tokens, and u_t what token t adds to it along its key. With D[t][s] the decay
// from after token s to after token t, and D[t] that from before the run:
//
//   u_t      = beta_t (v_t - D[t] S k_t - sum over s < t of D[t][s] (k_t . k_s) u_s)
//   result_t = scale (D[t] S q_t + sum over s <= t of D[t][s] (q_t . k_s) u_s)
//   S after  = D[last] S + sum over s of D[last][s] u_s k_s'
//
// The first line is a triangular system whose matrix doesn't depend on S. So one kernel inverts it for all chunks at
// once (delta_prepare.cuh), and another takes the state through them (delta_scan.cu). This is what passes between.
//
// Every row of a product's operand is f16 times a power of two of its own, its unit. All else is f32.
#pragma once

#include "mma.cuh"
#include "slots.cuh"

constexpr uint32_t CHUNK = DELTA_CHUNK_TOKENS, KEY_LEN = DELTA_CHUNK_LEN, KEY_TILES = KEY_LEN / 16;

// 16 rows of 16 f16 values, as the rows' first halves and then their second halves. So ldmatrix meets no bank conflict.
struct HalfTile {
    uint4 halves[2][16];

    // As the first operand of a product.
    INLINE void load_rows(uint32_t (&a)[4]) const { load_matrices(a, &halves[a_piece()][a_row()]); }
};

// Each row is a token. Within a tile, values 4i and 4i + 1 are word i of the first half, and 4i + 2 and 4i + 3 that of
// the second. Then the four columns that a lane holds of a tile of the state are neighbours in memory.
struct ChunkVectors {
    HalfTile queries[KEY_TILES], keys[KEY_TILES];
};
static_assert(sizeof(ChunkVectors) == DELTA_CHUNK_VECTORS_BYTES);

// What a value head needs besides. The factors take in the units of queries and keys, so `u` is times its key's unit.
struct ChunkTerms {
    // Row t has the weight of each token s in u_t, and in result_t. It is zero outside t's run.
    HalfTile solve, mix;
    // u_t = solve_unit_t * (sum over s of solve[t][s] * (of_value_s * v_s - of_recalled_s * S k_s))
    float of_value[CHUNK], of_recalled[CHUNK], solve_unit[CHUNK];
    // result_t = of_queried_t * S q_t + of_mixed_t * (sum over s of mix[t][s] * u_s)
    float of_queried[CHUNK], of_mixed[CHUNK];
    // D[t] and D[last][t]
    float decay_before[CHUNK], decay_after[CHUNK];
    SlotUse uses[CHUNK];
};
static_assert(sizeof(ChunkTerms) == DELTA_CHUNK_TERMS_BYTES);

INLINE uint32_t my_sequence() { return blockIdx.z; }

INLINE uint64_t vectors_of(const DeltaChunkParams& p, uint32_t chunk, uint32_t key_head) {
    return p.vectors + ((uint64_t{my_sequence()} * p.rule.key_heads + key_head) * p.chunks + chunk) * sizeof(ChunkVectors);
}

INLINE uint64_t terms_of(const DeltaChunkParams& p, uint32_t chunk, uint32_t head) {
    return p.terms + ((uint64_t{my_sequence()} * p.heads + head) * p.chunks + chunk) * sizeof(ChunkTerms);
}

// A chunk is cut into runs before each token that loads a slot, and after each that stores one.
struct Runs {
    // A bit for each token that ends a run.
    uint32_t ends;

    // Each lane of the warp gives the use of token `lane % CHUNK`.
    INLINE explicit Runs(SlotUse use) {
        const uint32_t loads = __ballot_sync(ALL_LANES, use.load != TOKEN_BEFORE);
        ends = __ballot_sync(ALL_LANES, use.store >= 0) | loads >> 1 | 1u << (CHUNK - 1);
    }

    // The ends of the run that holds `token`.
    INLINE uint32_t first(uint32_t token) const { return 32 - __clz(ends & ((1u << token) - 1)); }
    INLINE uint32_t last(uint32_t token) const { return token + __ffs(ends >> token) - 1; }
};

// The power of two that brings the greatest of some values to between 2^14 and 2^15, near the top of f16's range.
struct Unit {
    float value;

    Unit() = default;
    INLINE explicit Unit(float peak) : value(power_of_two_below(peak) * 0x1p-14f) {}

    INLINE uint32_t pair(float low, float high) const {
        const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(value));
        return to_f16_pair(low * inverse, high * inverse);
    }
};

// A warp's 16 by 16 sums. A lane has two rows and four columns.
struct SumTile {
    float sums[2][4] = {};

    INLINE static uint32_t row(uint32_t r) { return threadIdx.x % WARP / 4 + 8 * r; }
    INLINE static uint32_t column(uint32_t c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

    INLINE float& operator()(uint32_t r, uint32_t c) { return sums[c / 2][2 * r + c % 2]; }
    INLINE float operator()(uint32_t r, uint32_t c) const { return sums[c / 2][2 * r + c % 2]; }

    // Column c gains the products of the rows of `a` with row c of `tile`.
    INLINE void add_by_rows(const uint32_t (&a)[4], const HalfTile& tile) {
        uint32_t b[4];
        load_matrices(b, &tile.halves[b_piece()][b_row()]);
        add(a, b);
    }

    // The same with column c of `tile`.
    INLINE void add_by_columns(const uint32_t (&a)[4], const HalfTile& tile) {
        uint32_t b[4];
        load_transposed(b, &tile.halves[a_piece()][a_row()]);
        add(a, b);
    }

private:
    INLINE void add(const uint32_t (&a)[4], const uint32_t (&b)[4]) {
        mma_f16(sums[0], a, b[0], b[1]);
        mma_f16(sums[1], a, b[2], b[3]);
    }
};

#define UNROLLED(i, count) _Pragma("unroll") for (uint32_t i = 0; i < (count); ++i)
#define EACH_SUM(r, c) UNROLLED(r, 2) UNROLLED(c, 4)
