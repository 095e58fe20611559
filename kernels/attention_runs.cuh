// The rows of a block of attention, and the keys that they see.
//
// The rows are the (query, head) pairs of one KV head, so the heads of a group read its cache once. A block whose
// rows are of several sequences takes one run of them after another, each from fresh sums: in a shared product, a
// NaN among one sequence's values would reach the others through their weights of zero.
#pragma once

#include "attention.cuh"

// What shared memory holds of each row.
struct RowFacts {
    Reach reach;
    // Turns a product of the row's f16 query into a score.
    float scale;
    uint64_t mask;
};

// Adjacent rows of one block.
struct BlockRows {
    uint32_t first, count, group, kv_head, batch;
    RowFacts* facts;

    INLINE Query operator[](uint32_t local) const {
        return {(first + local) / group, kv_head * group + (first + local) % group, batch};
    }

    // Rows past the end repeat the last.
    INLINE uint32_t clamped(uint32_t local) const { return min(local, count - 1); }

    INLINE BlockRows part(uint32_t start, uint32_t end) const {
        return {first + start, end - start, group, kv_head, batch, facts + start};
    }
};

// A value that all lanes have, passed through a vote so that ptxas knows it. Branches on it then need no code or
// registers for a warp that has diverged.
INLINE uint32_t uniform(uint32_t value) { return __ballot_sync(ALL_LANES, value >> threadIdx.x % WARP & 1); }

INLINE uint32_t greatest_of_lanes(uint32_t value) { return uniform(reduce_lanes(value, Max())); }
INLINE uint32_t least_of_lanes(uint32_t value) { return ~greatest_of_lanes(~value); }

// The runs that start after some row.
struct LaterRuns {
    uint32_t count, first_row;

    // The keys that a run's rows see are of one sequence, and have no gap. Padding sees nothing, so it stays in the
    // run before it.
    INLINE LaterRuns(const BlockRows& rows, uint32_t after) : count(0), first_row(rows.count) {
#pragma unroll 1
        for (uint32_t base = after + 1; base < rows.count; base += WARP) {
            const uint32_t local = base + threadIdx.x % WARP;
            const Reach mine = rows.facts[rows.clamped(local)].reach,
                        before = rows.facts[rows.clamped(local - 1)].reach;
            const bool continues = !before.is_empty() && mine.first == before.first && mine.start <= before.end &&
                                   before.start <= mine.end;
            const uint32_t starts = __ballot_sync(ALL_LANES, !mine.is_empty() && !continues);
            if (count == 0 && starts != 0) first_row = base + __ffs(starts) - 1;
            count += __popc(starts);
        }
    }
};

// The keys of a run.
struct RunReach {
    // Those that any row sees, and those that every row sees with no mask to look at.
    Reach any;
    uint32_t common_start, common_end;

    // A run's first row is padding only if they all are.
    INLINE RunReach(const AttentionParams& p, const BlockRows& rows)
        : any(rows.facts[0].reach), common_start(any.start), common_end(any.end) {
#pragma unroll 1
        for (uint32_t base = 0; base < rows.count; base += WARP) {
            const Reach row = rows.facts[rows.clamped(base + threadIdx.x % WARP)].reach;
            if (!row.is_empty()) any = {any.first, min(any.start, row.start), max(any.end, row.end)};
            common_start = max(common_start, row.start);
            common_end = min(common_end, row.end);
        }
        any = {uniform(any.first), least_of_lanes(any.start), greatest_of_lanes(any.end)};
        common_start = greatest_of_lanes(common_start);
        common_end = p.mask.rows.data ? 0 : least_of_lanes(common_end);
    }

    INLINE bool all_see(uint32_t first_key, uint32_t keys) const {
        return first_key >= common_start && first_key + keys <= common_end;
    }
};

// Whether the mask shows a key, which lies in `cache_row`, to any of the rows that have it in reach. Each run of
// LANES lanes asks about one key. The whole warp must call it.
template <uint32_t LANES>
INLINE bool mask_shows(const AttentionParams& p, const BlockRows& rows, uint32_t key, uint32_t cache_row) {
    // Later queries usually see more, and a mask without a head axis is alike for a whole group.
    const int step = p.mask.shape[2] == 1 ? rows.group : 1;
    const uint32_t lane = fresh_thread() % WARP;
    bool is_shown = false;
#pragma unroll 1
    for (int last = rows.count - 1; last > -step && !__all_sync(ALL_LANES, is_shown); last -= LANES * step) {
        const RowFacts& row = rows.facts[max(last - static_cast<int>(lane % LANES) * step, 0)];
        const bool shows = row.reach.has(key) && mask_value(p, row.mask, cache_row) != minus_infinity();
        is_shown |= (__ballot_sync(ALL_LANES, shows) >> lane / LANES * LANES) % (1u << LANES) != 0;
    }
    return is_shown;
}
