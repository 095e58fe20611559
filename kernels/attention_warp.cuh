// One warp's part of attention: the scores of a few rows, and the running sums of their values.
//
// Keys are the 16 rows of each product and the result's rows its 8 columns, so that a decoding group of up to 8 heads
// wastes the least of a tensor core. Scores are in units of log 2.
#pragma once

#include "attention_runs.cuh"
#include "attention_tiles.cuh"

// A band is 8 rows, and a chunk 16 keys.
constexpr uint32_t BAND = 8, CHUNK = 16;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f, LOWEST = -3.40282347e38f;
// A row's weights are relative to a score that may lie this far below its greatest, so that its sums are seldom
// rescaled. They stay within f16.
constexpr float SLACK = 8.0f;

INLINE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

INLINE uint32_t pack_f16(float low, float high) {
    if constexpr (!HAS_ASYNC_COPIES) return to_f16_pair(low, high);
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Transposes an 8 by 8 matrix of f16, of which lane l has word l % 4 of row l / 4.
INLINE uint32_t transposed(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Reduces over the eight lanes that have the same rows.
template <class Op> INLINE float reduce_keys(float value, Op op) {
#pragma unroll
    for (uint32_t step = 4; step < WARP; step *= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// What a warp found for a band.
template <uint32_t LEN> struct BandSums {
    float values[BAND][LEN + 4];
    float greatest[BAND], total[BAND];
};

// In each of its bands a thread has two rows: of the scores those of every eighth key, and every eighth value.
template <class Shape> struct WarpRows {
    static constexpr uint32_t LEN = Shape::LEN, HELD = Shape::HELD, BANDS = Shape::BANDS, CHUNKS = Shape::CHUNKS;
    using Scores = float[CHUNKS][BANDS][4];
    using Weights = uint32_t[CHUNKS][BANDS][2];

    const BlockRows& rows;
    const uint32_t first_row;
    uint32_t q[HELD / 32][BANDS][4];
    float values[LEN / 16][BANDS][4];
    float scale[BANDS][2], greatest[BANDS][2], total[BANDS][2];

    template <class Act> static INLINE void each_row(Act act) {
#pragma unroll
        for (uint32_t i = 0; i < 2 * BANDS; ++i) act(i / 2, i % 2);
    }

    INLINE float& value(uint32_t band, uint32_t r, uint32_t i) { return values[i / 2][band][i % 2 * 2 + r]; }

    INLINE const RowFacts& facts(uint32_t band, uint32_t r) const {
        return rows.facts[rows.clamped(first_row + band * BAND + fresh_thread() % 4 * 2 + r)];
    }

    // Loads 32 values of each query from an area of shared memory.
    INLINE void load_queries(uint32_t (&out)[BANDS][4], uint32_t area, uint32_t pitch, uint32_t first_value) const {
#pragma unroll
        for (uint32_t band = 0; band < BANDS; ++band) {
            const uint32_t row = rows.clamped(first_row + band * BAND + threadIdx.x % 8);
            load_matrices(out[band],
                          in_shared<char>(area + row * pitch + threadIdx.x % WARP / 8 * 16) + 2 * first_value);
        }
    }

    INLINE WarpRows(const BlockRows& rows, uint32_t first_row) : rows(rows), first_row(first_row) {
#pragma unroll
        for (uint32_t i = 0; i < HELD / 32; ++i) load_queries(q[i], Shape::HELD_AT, PITCH<HELD>, 32 * i);
        each_row([&](uint32_t band, uint32_t r) {
            scale[band][r] = facts(band, r).scale;
            greatest[band][r] = LOWEST;
            total[band][r] = 0.0f;
#pragma unroll
            for (uint32_t i = 0; i < LEN / 8; ++i) value(band, r, i) = 0.0f;
        });
    }

    INLINE void multiply(Scores& scores, uint32_t keys) const {
        const char* mine = in_shared<char>(keys + a_row() * PITCH<LEN> + a_piece() * 16);
#pragma unroll
        for (uint32_t i = 0; i < LEN / 32; ++i) {
            uint32_t rest[BANDS][4];
            if (i >= HELD / 32) load_queries(rest, Shape::REST_AT, PITCH<LEN - HELD>, 32 * i - HELD);
            const auto& b = i < HELD / 32 ? q[i % (HELD / 32)] : rest;
#pragma unroll
            for (uint32_t j = 0; j < 2 * CHUNKS; ++j) {
                const uint32_t half = j / CHUNKS, chunk = j % CHUNKS;
                uint32_t a[4];
                load_matrices(a, mine + chunk * CHUNK * PITCH<LEN> + 64 * i + 32 * half);
#pragma unroll
                for (uint32_t band = 0; band < BANDS; ++band)
                    mma_f16(scores[chunk][band], a, b[band][2 * half], b[band][2 * half + 1]);
            }
        }
    }

    // Calls `change` with each score of a row, and the number of its key among this thread's.
    template <class Change> static INLINE void each_score(Scores& scores, uint32_t band, uint32_t r, Change change) {
#pragma unroll
        for (uint32_t i = 0; i < 2 * CHUNKS; ++i) change(scores[i / 2][band][i % 2 * 2 + r], i);
    }

    // A key out of reach reads the mask at its sequence's first row and drops it, so that no branch keeps the loads
    // apart.
    template <class Bias> INLINE void add_mask(const AttentionParams& p, Scores& scores, uint32_t my_key) const {
        const uint32_t first_place = place_in_ring(p, my_key), step = place_in_ring(p, 8);
        each_row([&](uint32_t band, uint32_t r) {
            const RowFacts& row = facts(band, r);
            const Bias* biases = at<const Bias>(row.mask) + row.reach.first;
            uint32_t place = first_place;
            each_score(scores, band, r, [&](float& score, uint32_t) {
                const bool is_hidden = score == minus_infinity();
                const Bias stored = __ldg(biases + (is_hidden ? 0 : place));
                const float bias = sizeof(Bias) == 2 ? from_f16(stored) : stored, sum = fmaf(bias, LOG2_E, score);
                // However low a finite bias is, it hides nothing.
                score = is_hidden || bias == minus_infinity() ? minus_infinity() : sum < LOWEST ? LOWEST : sum;
                // The difference wraps, and so is the greater, until the ring's end is passed.
                place = min(place + step, place + step - p.ring);
            });
        });
    }

    // A key that a row doesn't see gets minus infinity, whatever its product.
    INLINE void hide(const AttentionParams& p, Scores& scores, uint32_t first_key) const {
        const uint32_t my_key = first_key + fresh_thread() % WARP / 4;
        each_row([&](uint32_t band, uint32_t r) {
            const Reach reach = facts(band, r).reach;
            each_score(scores, band, r, [&](float& score, uint32_t i) {
                if (!reach.has(my_key + 8 * i)) score = minus_infinity();
            });
        });
        if (!p.mask.rows.data) return;
        if (p.mask.type == TYPE_F32) add_mask<float>(p, scores, my_key);
        else add_mask<uint16_t>(p, scores, my_key);
    }

    // Moves the rows whose scores have outgrown their slack. The others keep their bits.
    INLINE void make_room(Scores& scores) {
        float peak[BANDS][2];
        bool is_cramped = false;
        each_row([&](uint32_t band, uint32_t r) {
            float& most = peak[band][r];
            each_score(scores, band, r, [&](float score, uint32_t i) { most = i == 0 ? score : fmaxf(most, score); });
            is_cramped |= __fsub_rn(most, greatest[band][r]) > SLACK;
        });
        if (!__any_sync(ALL_LANES, is_cramped)) return;
        each_row([&](uint32_t band, uint32_t r) {
            const float most = reduce_keys(peak[band][r], Max()), old = greatest[band][r];
            const bool moves = __fsub_rn(most, old) > SLACK;
            const float kept = moves ? power_of_two(__fsub_rn(old, most)) : 1.0f;
            if (moves) greatest[band][r] = most;
            total[band][r] = __fmul_rn(total[band][r], kept);
#pragma unroll
            for (uint32_t i = 0; i < LEN / 8; ++i) value(band, r, i) *= kept;
        });
    }

    // The weights of the keys from `first_key`, which lie at `keys` in shared memory. Each rounding is spelled out:
    // left to choose what to contract, the compiler might treat two rows differently.
    INLINE void weigh(const AttentionParams& p, Weights& weights, uint32_t keys, uint32_t first_key, bool all_see) {
        Scores scores = {};
        multiply(scores, keys);
        const auto change_all = [&](auto change) {
            each_row([&](uint32_t band, uint32_t r) {
                each_score(scores, band, r, [&](float& score, uint32_t) { score = change(score, band, r); });
            });
        };
        change_all([&](float product, uint32_t band, uint32_t r) { return __fmul_rn(product, scale[band][r]); });
        if (p.soft_cap != 0.0f)
            change_all([&](float score, uint32_t, uint32_t) { return __fmul_rn(p.soft_cap * LOG2_E, tanhf(score)); });
        if (!all_see) hide(p, scores, first_key);
        make_room(scores);
        change_all(
            [&](float score, uint32_t band, uint32_t r) { return power_of_two(__fsub_rn(score, greatest[band][r])); });
#pragma unroll
        for (uint32_t i = 0; i < 2 * CHUNKS * BANDS; ++i) {
            const uint32_t chunk = i / 2 / BANDS, band = i / 2 % BANDS, half = i % 2;
            const float low = scores[chunk][band][2 * half], high = scores[chunk][band][2 * half + 1];
            total[band][0] = __fadd_rn(total[band][0], low);
            total[band][1] = __fadd_rn(total[band][1], high);
            weights[chunk][band][half] = transposed(pack_f16(low, high));
        }
    }

    // Adds the values that lie at `tile` in shared memory.
    INLINE void add(const Weights& weights, uint32_t tile) {
        const char* mine = in_shared<char>(tile + b_row() * PITCH<LEN> + b_piece() * 16);
#pragma unroll
        for (uint32_t j = 0; j < CHUNKS * LEN / 16; ++j) {
            const uint32_t chunk = j / (LEN / 16), i = j % (LEN / 16);
            // For 7.5, ptxas would otherwise load so far ahead that it spills.
            if (!HAS_ASYNC_COPIES && j % 4 == 0) __syncwarp();
            uint32_t a[4];
            load_transposed(a, mine + chunk * CHUNK * PITCH<LEN> + 32 * i);
#pragma unroll
            for (uint32_t band = 0; band < BANDS; ++band)
                mma_f16(values[i][band], a, weights[chunk][band][0], weights[chunk][band][1]);
        }
    }

    // Gives up the first band, and puts the last in its place.
    INLINE void spill(BandSums<LEN>& sums) {
#pragma unroll
        for (uint32_t r = 0; r < 2; ++r) {
            const uint32_t row = threadIdx.x % 4 * 2 + r, first = threadIdx.x % WARP / 4;
#pragma unroll
            for (uint32_t i = 0; i < LEN / 8; ++i) {
                sums.values[row][first + 8 * i] = value(0, r, i);
                value(0, r, i) = value(BANDS - 1, r, i);
            }
            const float sum = reduce_keys(total[0][r], Sum());
            if (first == 0) {
                sums.greatest[row] = __fmul_rn(greatest[0][r], LN_2);
                sums.total[row] = sum;
            }
            greatest[0][r] = greatest[BANDS - 1][r];
            total[0][r] = total[BANDS - 1][r];
        }
    }
};
