// What the attention kernels share. The keys are dealt to `splits` blocks in turn, so the work follows the true
// length of the context whatever the cache's size. Several splits leave partial results, and the last to end merges
// them.
//
// A split, a warp or a key that a row sees nothing of adds exact zeros to it. So given the same number of splits, a
// row gets the same bits whichever other rows share its block. Keys are dealt by their number in their sequence, so
// where that lies in the cache doesn't matter either.
#pragma once

#include "last_block.cuh"
#include "params/attention.h"
#include "rows.cuh"

// threadIdx.x, for use inside a long loop. What follows from this one isn't computed before the loop, where the
// addresses of every case would each take a register.
INLINE uint32_t fresh_thread() {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    __builtin_assume(thread < ATTENTION_THREADS);
    return thread;
}

// One row of the result.
struct Query {
    uint32_t query, head, batch;
};

// Keys `start..end` of the sequence whose key 0 lies in row `first`. All three are zero if there are no such keys.
struct Reach {
    uint32_t first, start, end;

    INLINE bool is_empty() const { return end == 0; }
    INLINE bool has(uint32_t key) const { return key - start < end - start; }
};

// The keys that a query sees, where its mask allows. Their rows are all in the cache.
INLINE Reach reach_of(const AttentionParams& p, uint32_t query) {
    const uint32_t rows = p.keys;
    uint32_t first = 0, count = rows;
    if (p.positions) count = max(at<const int32_t>(p.positions)[query], -1) + 1u;
    if (p.ranges) {
        const int32_t* pair = at<const int32_t>(p.ranges + query * p.range_stride);
        // A negative row becomes one past the cache.
        first = pair[0];
        count = max(pair[1], 0);
    }
    const uint32_t room = rows - min(first, rows);
    const uint32_t start = count - min(count, p.window), end = p.ring <= room ? count : min(count, room);
    return start < end ? Reach{first, start, end} : Reach{};
}

// How far a key lies from its sequence's first row.
INLINE uint32_t place_in_ring(const AttentionParams& p, uint32_t key) { return key < p.ring ? key : key % p.ring; }

// The cache's row that holds the key of one of the mask's columns, or NO_ROW.
INLINE uint32_t listed_row(const AttentionParams& p, uint32_t column, uint32_t batch) {
    if (!p.rows.data) return column;
    const uint32_t row = __ldg(at<const uint32_t>(row_of(p.rows, batch, 0, 0)) + column);
    return row < p.k.shape[1] ? row : NO_ROW;
}

INLINE uint64_t mask_row(const AttentionParams& p, const Query& row) {
    return p.mask.rows.data ? repeated_row_of(p.mask, {row.query, row.head, row.batch}) : 0;
}

INLINE float mask_value(const AttentionParams& p, uint64_t row, uint64_t cache_row) {
    return p.mask.type == TYPE_F32 ? at<const float>(row)[cache_row] : from_f16(at<const uint16_t>(row)[cache_row]);
}

// exp(score - greatest), and zero where nothing has been seen.
INLINE float weight_of(float score, float greatest) {
    return score == minus_infinity() ? 0.0f : __expf(score - greatest);
}

// The splits that have work: `count` of them from `first`, going round. Of 8, {6, 3} means splits 6, 7 and 0.
struct BusySplits {
    uint32_t first, count;

    // Where runs `start..end` of keys are dealt out, run `n` to split `n % splits`. With none, one split writes zeros.
    INLINE BusySplits(const AttentionParams& p, uint32_t start, uint32_t end)
        : first(start == 0 ? 0 : start % p.splits), count(max(min(end - start, p.splits), 1u)) {}

    INLINE uint32_t nth(const AttentionParams& p, uint32_t n) const {
        return first + n < p.splits ? first + n : first + n - p.splits;
    }

    INLINE bool has(const AttentionParams& p, uint32_t split) const {
        return split < p.splits && (split < first ? split + p.splits : split) - first < count;
    }
};

// A warp's result for one part of a row. Part `n` has the COUNT * WARP values from `n` times that.
template <uint32_t COUNT> struct RowResult {
    Query row;
    uint32_t part;
    // The weights are relative to that of the greatest score.
    float greatest = minus_infinity(), total = 0.0f, values[COUNT] = {};

    INLINE uint32_t place(uint32_t i) const { return (part * COUNT + i) * WARP + threadIdx.x % WARP; }

    INLINE uint64_t row_number(const AttentionParams& p) const {
        return (static_cast<uint64_t>(row.batch) * p.queries + row.query) * p.heads + row.head;
    }

    INLINE float* partial_values(const AttentionParams& p, uint32_t split) const {
        return at<float>(p.partial_values) + (row_number(p) * p.splits + split) * p.v.shape[0];
    }

    INLINE float2* partial_totals(const AttentionParams& p) const {
        return at<float2>(p.partial_totals) + (row_number(p) * p.parts + part) * p.splits;
    }

    // Each step replaces the values a and b that lie `step` apart by a + b and a - b.
    INLINE void transform(uint32_t len) {
#pragma unroll 1
        for (uint32_t step = 1; step < min(len, WARP); step *= 2) {
#pragma unroll
            for (uint32_t i = 0; i < COUNT; ++i) {
                const float other = __shfl_xor_sync(ALL_LANES, values[i], step);
                values[i] = threadIdx.x & step ? other - values[i] : other + values[i];
            }
        }
#pragma unroll
        for (uint32_t step = 1; step < COUNT; step *= 2) {
#pragma unroll
            for (uint32_t i = 0; i < COUNT; ++i) {
                if (i & step || step * WARP >= len) continue;
                const float a = values[i], b = values[i | step];
                values[i] = a + b;
                values[i | step] = a - b;
            }
        }
        const float factor = rsqrtf(len);
#pragma unroll
        for (uint32_t i = 0; i < COUNT; ++i) values[i] *= factor;
    }

    INLINE void store_final(const AttentionParams& p) {
        const float* gate = at<const float>(row_of(p.gate, row.head, row.query, row.batch));
        float* out = at<float>(row_of(p.out, row.head, row.query, row.batch));
        float gates[COUNT];
#pragma unroll
        for (uint32_t i = 0; i < COUNT; ++i)
            gates[i] = p.gate.data && place(i) < p.v.shape[0] ? __ldg(gate + place(i)) : 0.0f;
        const float sink = p.sinks ? weight_of(at<const float>(p.sinks)[row.head], greatest) : 0.0f;
        // An exact division is a call, around which the tensor-core kernels would spill registers.
        const float inverse = __fdividef(1.0f, __fadd_rn(total, sink));
#pragma unroll
        for (uint32_t i = 0; i < COUNT; ++i) values[i] = total == 0.0f ? 0.0f : __fmul_rn(values[i], inverse);
        if (p.hadamard > 1) transform(p.hadamard);
#pragma unroll
        for (uint32_t i = 0; i < COUNT; ++i) {
            if (place(i) < p.v.shape[0])
                out[place(i)] = p.gate.data ? __fdividef(values[i], 1.0f + expf(-gates[i])) : values[i];
        }
    }

    // Stores what this block found, as the `n`th of the busy splits.
    INLINE void store(const AttentionParams& p, const BusySplits& busy, uint32_t n) {
        if (busy.count == 1) return store_final(p);
        const uint32_t split = busy.nth(p, n);
#pragma unroll
        for (uint32_t i = 0; i < COUNT; ++i) {
            if (place(i) < p.v.shape[0]) partial_values(p, split)[place(i)] = values[i];
        }
        if (threadIdx.x % WARP == 0) partial_totals(p)[split] = {greatest, total};
    }

    // Adds up what the busy splits stored, from split 0 up. It must start empty.
    INLINE void merge(const AttentionParams& p, const BusySplits& busy) {
        static_assert(ATTENTION_MAX_SPLITS == 2 * WARP);
        const auto totals_of = [&](uint32_t split) {
            return busy.has(p, split) ? __ldcg(partial_totals(p) + split) : float2{minus_infinity(), 0.0f};
        };
        const float2 low = totals_of(threadIdx.x % WARP), high = totals_of(threadIdx.x % WARP + WARP);
        greatest = reduce_lanes(fmaxf(low.x, high.x), Max());
        const float low_weight = weight_of(low.x, greatest), high_weight = weight_of(high.x, greatest);
        total = reduce_lanes(fmaf(high_weight, high.y, low_weight * low.y), Sum());

        // Only this block is still running, so it takes many loads at a time.
        constexpr uint32_t AT_ONCE = WARP / COUNT;
#pragma unroll 1
        for (uint32_t first = 0; first < min(busy.first + busy.count, p.splits); first += AT_ONCE) {
            const float weights = first < WARP ? low_weight : high_weight;
            float found[AT_ONCE][COUNT];
#pragma unroll
            for (uint32_t j = 0; j < AT_ONCE * COUNT; ++j) {
                const uint32_t split = first + j / COUNT, index = place(j % COUNT);
                const bool exists = busy.has(p, split) && index < p.v.shape[0];
                found[j / COUNT][j % COUNT] = exists ? __ldcg(partial_values(p, split) + index) : 0.0f;
            }
#pragma unroll
            for (uint32_t j = 0; j < AT_ONCE; ++j) {
                const float weight = __shfl_sync(ALL_LANES, weights, (first + j) % WARP);
#pragma unroll
                for (uint32_t i = 0; i < COUNT; ++i) values[i] = fmaf(weight, found[j][i], values[i]);
            }
        }
    }
};

// Gives one part of a row its final values, once all of its splits are stored.
template <uint32_t COUNT>
INLINE void merge_splits(const AttentionParams& p, const Query& row, uint32_t part, const BusySplits& busy) {
    RowResult<COUNT> result = {row, part};
    result.merge(p, busy);
    result.store_final(p);
}
