// Attention over keys and values of any type, length and alignment, in f32 throughout. A warp takes one row of
// the result, one split, and up to ATTENTION_PLAIN_VALUES of the row's values.
#include "attention.cuh"
#include "values.cuh"

constexpr uint32_t COUNT = ATTENTION_PLAIN_VALUES / WARP;

KERNEL __launch_bounds__(WARP) void attention_plain(const AttentionParams p) {
    __shared__ float sums[ATTENTION_PLAIN_VALUES];
    const auto [head, query, batch] = row_index(blockIdx.x, p.heads, p.queries);
    const Query row = {query, head, batch};
    const uint32_t kv_head = head / (p.heads / p.k.shape[2]);
    const Reach reach = reach_of(p, query);
    const BusySplits busy(p, 0, reach.end - reach.start);
    if (blockIdx.y >= busy.count) return;
    const uint32_t first = blockIdx.z * ATTENTION_PLAIN_VALUES,
                   count = min(p.v.shape[0] - first, ATTENTION_PLAIN_VALUES);
    const float* q = at<const float>(row_of(p.q, query, head, batch));
    const uint64_t mask = mask_row(p, row);

    float greatest = minus_infinity(), total = 0.0f;
    for (uint32_t i = threadIdx.x; i < ATTENTION_PLAIN_VALUES; i += WARP) sums[i] = 0.0f;
#pragma unroll 1
    for (uint32_t key = reach.start + blockIdx.y; key < reach.end; key += p.splits) {
        const uint32_t column = reach.first + place_in_ring(p, key);
        const float bias = mask ? mask_value(p, mask, column) : 0.0f;
        if (bias == minus_infinity()) continue;
        const uint32_t cache_row = listed_row(p, column, batch);
        const uint64_t k = row_of(p.k.rows, cache_row, kv_head, batch), v = row_of(p.v.rows, cache_row, kv_head, batch);
        float dot = 0.0f;
#pragma unroll 1
        for (uint32_t i = threadIdx.x; i < p.k.shape[0] && cache_row != NO_ROW; i += WARP)
            dot += q[i] * load_value(p.k.type, p.k.packed, k, p.k.shape[0], i);
        const float scaled = reduce_lanes(dot, Sum()) * p.scale;
        const float score = (p.soft_cap != 0.0f ? p.soft_cap * tanhf(scaled) : scaled) + bias;
        const float next = fmaxf(greatest, score);
        const float kept = weight_of(greatest, next), weight = weight_of(score, next);
        greatest = next;
        total = total * kept + weight;
#pragma unroll 1
        for (uint32_t i = threadIdx.x; i < count; i += WARP) {
            const float value = cache_row == NO_ROW ? 0.0f : load_value(p.v.type, p.v.packed, v, p.v.shape[0], first + i);
            sums[i] = sums[i] * kept + weight * value;
        }
    }
    RowResult<COUNT> result = {row, blockIdx.z, greatest, total};
#pragma unroll
    for (uint32_t i = 0; i < COUNT; ++i) result.values[i] = sums[i * WARP + threadIdx.x];
    result.store(p, busy, blockIdx.y);
    if (busy.count > 1 && is_last_block(p.counters, blockIdx.z * gridDim.x + blockIdx.x, busy.count))
        merge_splits<COUNT>(p, row, blockIdx.z, busy);
}
