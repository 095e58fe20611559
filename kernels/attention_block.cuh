// One block of attention on tensor cores: it takes each run of its rows through its share of their keys.
#pragma once

#include "attention_warp.cuh"

constexpr uint32_t WARPS = ATTENTION_THREADS / WARP;

INLINE uint32_t my_warp() { return uniform(threadIdx.x / WARP); }

constexpr __host__ __device__ uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

// How a block's warps divide a run of up to ROWS rows. With few rows they share them, and each takes one chunk of a
// tile. With many, each has its own and takes every chunk.
template <uint32_t HEAD, uint32_t WARP_BANDS, bool FEW> struct Shape {
    static constexpr uint32_t LEN = HEAD, BANDS = WARP_BANDS;
    static constexpr bool HAS_FEW_ROWS = FEW;
    // Whether the sums take half of a thread's registers.
    static constexpr bool IS_TIGHT = LEN * BANDS == 512;
    // So many values of each query stay in registers, and the rest in shared memory.
    static constexpr uint32_t HELD = IS_TIGHT ? LEN / 4 : LEN;
    // Tiles are shorter where registers are scarce: for their scores, and on 7.5 for the next tile too.
    static constexpr bool HAS_SHORT_TILES = HAS_ASYNC_COPIES ? IS_TIGHT && !FEW : IS_TIGHT || !FEW;
    static constexpr uint32_t KEYS = lesser(ATTENTION_KEYS, (HAS_SHORT_TILES ? 8192 : 16384) / LEN);
    static constexpr uint32_t KEY_WARPS = FEW ? KEYS / CHUNK : 1, CHUNKS = KEYS / CHUNK / KEY_WARPS;
    static constexpr uint32_t ROWS = (FEW ? ATTENTION_FEW_ROWS : ATTENTION_PREFILL_ROWS) / 2 * BANDS;
    static_assert(ROWS / (BANDS * BAND) * KEY_WARPS <= WARPS && BAND == WARPS);

    // The queries' held part passes through the tiles' buffers. A few rows leave room for the first keys to arrive.
    static constexpr uint32_t HELD_AT = FEW ? Tiles<LEN, KEYS>::TILE : 0, HELD_END = HELD_AT + ROWS * PITCH<HELD>;
    static constexpr uint32_t REST_AT =
        HELD_END > Tiles<LEN, KEYS>::SHARED_BYTES ? HELD_END : Tiles<LEN, KEYS>::SHARED_BYTES;
    static constexpr uint32_t ROOM = lesser(LEN * ATTENTION_SHARED_PER_VALUE,
                                            HAS_ASYNC_COPIES ? ATTENTION_SHARED_LIMIT : ATTENTION_SHARED_LIMIT_ON_75);
    static_assert(REST_AT + (HELD < LEN ? ROWS * PITCH<LEN - HELD> : 0) <= ROOM);
    static_assert(KEY_WARPS * sizeof(BandSums<LEN>) <= ROOM);
};

// Puts the queries in shared memory as f16, a row to a warp.
template <class Shape> INLINE void stage_queries(const AttentionParams& p, const BlockRows& rows) {
    constexpr uint32_t PAIRS = Shape::LEN / 2 / WARP, HELD_PAIRS = Shape::HELD / 2 / WARP;
    const uint32_t lane = threadIdx.x % WARP;
#pragma unroll 1
    for (uint32_t local = my_warp(); local < rows.count; local += WARPS) {
        const Query row = rows[local];
        const float* source = at<const float>(row_of(p.q, row.query, row.head, row.batch)) + 2 * lane;
        float2 pairs[PAIRS];
        float peak = 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < PAIRS; ++i) {
            const bool exists = 2 * (i * WARP + lane) < p.k.shape[0];
            pairs[i] = exists ? float2{source[2 * i * WARP], source[2 * i * WARP + 1]} : float2{};
            peak = fmaxf(peak, fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
        }
        // Scaled by a power of two, a query of any size fits f16.
        const float unit = power_of_two_below(reduce_lanes(peak, Max())) * (1.0f / 1024);
        const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(unit));
        uint32_t* held = in_shared<uint32_t>(Shape::HELD_AT + local * PITCH<Shape::HELD>) + lane;
        uint32_t* rest = in_shared<uint32_t>(Shape::REST_AT + local * PITCH<Shape::LEN - Shape::HELD>) + lane;
#pragma unroll
        for (uint32_t i = 0; i < PAIRS; ++i)
            (i < HELD_PAIRS ? held[i * WARP] : rest[(i - HELD_PAIRS) * WARP]) =
                pack_f16(pairs[i].x * inverse, pairs[i].y * inverse);
        if (lane == 0) rows.facts[local].scale = p.scale * (p.soft_cap != 0.0f ? 1.0f : LOG2_E) * unit;
    }
}

// Stores one band after another, a row to a warp. The warps that shared it are merged in a fixed order.
template <class Shape>
INLINE void store_rows(const AttentionParams& p, WarpRows<Shape>& mine, const BusySplits& busy, uint32_t turn) {
    BandSums<Shape::LEN>* sums = in_shared<BandSums<Shape::LEN>>(0);
    const uint32_t warp = my_warp();
#pragma unroll 1
    for (uint32_t first = 0; first < mine.rows.count; first += BAND) {
        __syncthreads();
        if (first - mine.first_row < Shape::BANDS * BAND) mine.spill(sums[warp % Shape::KEY_WARPS]);
        __syncthreads();
        if (first + warp >= mine.rows.count) continue;
        RowResult<Shape::LEN / WARP> result = {mine.rows[first + warp]};
#pragma unroll
        for (uint32_t w = 0; w < Shape::KEY_WARPS; ++w)
            result.greatest = fmaxf(result.greatest, sums[w].greatest[warp]);
#pragma unroll
        for (uint32_t w = 0; w < Shape::KEY_WARPS; ++w) {
            const float weight = Shape::KEY_WARPS == 1 ? 1.0f : weight_of(sums[w].greatest[warp], result.greatest);
            result.total = fmaf(weight, sums[w].total[warp], result.total);
#pragma unroll
            for (uint32_t i = 0; i < Shape::LEN / WARP; ++i)
                result.values[i] = fmaf(weight, sums[w].values[warp][result.place(i)], result.values[i]);
        }
        result.store(p, busy, turn);
    }
}

// A tile, and the cache's row that this thread copies for it.
struct Stop {
    uint32_t first_key, row;
};

// The first tile in which any row sees a key, from `first_key` in steps of `stride`. Every thread must call it.
template <class Tiles>
INLINE Stop next_stop(const AttentionParams& p, const BlockRows& rows, const Reach& reach, uint32_t first_key,
                      uint32_t stride) {
#pragma unroll 1
    for (;; first_key += stride) {
        const uint32_t key = first_key + typename Tiles::Plain().my_key(), row = reach.first + place_in_ring(p, key);
        if (!p.mask.rows.data || first_key >= reach.end) return {first_key, reach.has(key) ? row : NO_ROW};
        const bool is_seen = mask_shows<Tiles::Plain::LANES>(p, rows, key, row);
        if (uniform(__syncthreads_or(is_seen))) return {first_key, is_seen ? listed_row(p, row, rows.batch) : NO_ROW};
    }
}

// A block of many rows is worth another split only for so many more keys.
constexpr uint32_t KEYS_OF_A_SPLIT = 2048;

// This block's share of a run: tile `turn` of those that its rows see, and one in each round of the splits after that.
template <class Shape>
INLINE void attend(const AttentionParams& p, const BlockRows& rows, uint32_t turn, uint32_t counter) {
    using Cache = Tiles<Shape::LEN, Shape::KEYS>;
    const RunReach reach(p, rows);
    const uint32_t first_tile = reach.any.start / Shape::KEYS,
                   end_tile = (reach.any.end + Shape::KEYS - 1) / Shape::KEYS;
    const uint32_t worth = max(p.filling_splits, (reach.any.end - reach.any.start) / KEYS_OF_A_SPLIT);
    const BusySplits busy =
        Shape::HAS_FEW_ROWS ? BusySplits(p, first_tile, end_tile) : BusySplits(p, 0, min(end_tile - first_tile, worth));
    if (turn >= busy.count) return;

    const uint32_t warp = my_warp(), stride = busy.count * Shape::KEYS;
    Cache cache(p, rows.kv_head, rows.batch);
    Stop stop = next_stop<Cache>(p, rows, reach.any, (first_tile + turn) * Shape::KEYS, stride);
    if (Shape::HAS_FEW_ROWS) cache.start(Cache::K, stop.row);
    stage_queries<Shape>(p, rows);
    __syncthreads();
    WarpRows<Shape> mine(rows, warp / Shape::KEY_WARPS * Shape::BANDS * BAND);
    __syncthreads();
    if (!Shape::HAS_FEW_ROWS) cache.start(Cache::K, stop.row);
    cache.start(Cache::V, stop.row);

    // Warps without rows only help with the tiles.
    const bool has_rows = mine.first_row < rows.count;
    const uint32_t my_key = warp % Shape::KEY_WARPS * CHUNK, my_bytes = my_key * PITCH<Shape::LEN>;
#pragma unroll 1
    while (stop.first_key < reach.any.end) {
        const Stop next = next_stop<Cache>(p, rows, reach.any, stop.first_key + stride, stride);
        const bool has_next = next.first_key < reach.any.end, all_see = reach.all_see(stop.first_key, Shape::KEYS);
        typename WarpRows<Shape>::Weights weights = {};
        cache.receive(Cache::K, stop.row, has_next, next.row);
        if (has_rows) mine.weigh(p, weights, cache.tile(Cache::K) + my_bytes, stop.first_key + my_key, all_see);
        cache.release(Cache::K, has_next, next.row);
        cache.receive(Cache::V, stop.row, has_next, next.row);
        if (has_rows) mine.add(weights, cache.tile(Cache::V) + my_bytes);
        cache.release(Cache::V, has_next, next.row);
        stop = next;
    }
    // If there was no tile, zeros are still on their way.
    wait_for_copies<0>();
    store_rows(p, mine, busy, turn);
    // This is also the barrier before the next run reuses the shared memory.
    if (!uniform(is_last_block(p.counters, counter, busy.count)) || busy.count == 1) return;
#pragma unroll 1
    for (uint32_t local = warp; local < rows.count; local += WARPS)
        merge_splits<Shape::LEN / WARP>(p, rows[local], 0, busy);
}

// Runs that fit the shape Few take it, and the others take Many.
template <class Few, class Many = Few> INLINE void attention(const AttentionParams& p) {
    __shared__ RowFacts facts[Many::ROWS];
    const uint32_t kv_heads = p.k.shape[2], group = p.heads / kv_heads;
    // The last queries see the most keys, so they go first.
    const uint32_t block = gridDim.x - 1 - blockIdx.x, first = block * p.block_rows;
    const uint32_t count = min(p.block_rows, p.queries * group - first);
    const BlockRows all = {first, count, group, blockIdx.z % kv_heads, blockIdx.z / kv_heads, facts};
    if (threadIdx.x < count) {
        const Query row = all[threadIdx.x];
        facts[threadIdx.x].reach = reach_of(p, row.query);
        facts[threadIdx.x].mask = mask_row(p, row);
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t start = 0, done = 0; start < count; ++done) {
        const LaterRuns later(all, start);
        const BlockRows run = all.part(start, later.first_row);
        // Each run's tiles are dealt from another block on, so that short sequences are computed side by side.
        uint32_t turn = blockIdx.y;
        if (later.count != 0) turn = (turn + later.count * max(p.splits / (done + 1 + later.count), 1u)) % p.splits;
        // From one run to the next, the block or the first query rises, so their sum tells runs apart.
        const uint32_t counter = blockIdx.z * (gridDim.x + p.queries) + block + run.first / group;
        if (Many::HAS_FEW_ROWS || run.count <= Few::ROWS) attend<Few>(p, run, turn, counter);
        else attend<Many>(p, run, turn, counter);
        start = later.first_row;
    }
}
