// Ops that reduce along rows. Each row has a block.
#include "ranks.cuh"
#include "rows.cuh"

#define EACH_IN_ROW(i) _Pragma("unroll 4") for (uint32_t i = threadIdx.x; i < p.extent.len; i += blockDim.x)
#define ROW_KERNEL KERNEL __launch_bounds__(1024)

INLINE RowIndex block_row(const ReduceParams& p) { return row_index(blockIdx.x, p.extent.n1, p.extent.n2); }

INLINE float row_sum(const ReduceParams& p, const float* x) {
    float sum = 0.0f;
    EACH_IN_ROW(i) sum += x[i];
    return reduce_block(sum, Sum(), 0.0f);
}

ROW_KERNEL void sum_rows(const ReduceParams p) {
    const float sum = row_sum(p, at<const float>(row_of(p.x, block_row(p))));
    if (threadIdx.x == 0) *at<float>(row_of(p.out, block_row(p))) = sum;
}

// Layer norm if `centred`, L2 norm if `by_length`, and else RMS norm, times `scale`, with an optional weight and bias.
ROW_KERNEL void normalize(const ReduceParams p) {
    const float* x = at<const float>(row_of(p.x, block_row(p)));
    float* out = at<float>(row_of(p.out, block_row(p)));
    const float mean = p.centred ? row_sum(p, x) / p.extent.len : 0.0f;
    float squares = 0.0f;
    EACH_IN_ROW(i) squares += (x[i] - mean) * (x[i] - mean);
    squares = reduce_block(squares, Sum(), 0.0f);
    const float scale = p.scale / (p.by_length ? fmaxf(sqrtf(squares), p.eps) : sqrtf(squares / p.extent.len + p.eps));
    EACH_IN_ROW(i) {
        float value = (x[i] - mean) * scale;
        if (p.weight) value = __fmul_rn(value, at<const float>(p.weight)[i]);
        if (p.bias) value += at<const float>(p.bias)[i];
        out[i] = value;
    }
}

ROW_KERNEL void soft_max(const ReduceParams p) {
    const float* x = at<const float>(row_of(p.x, block_row(p)));
    float* out = at<float>(row_of(p.out, block_row(p)));
    const uint64_t mask = p.mask.rows.data ? repeated_row_of(p.mask, block_row(p)) : 0;
    const uint64_t mask_step = p.mask.type == TYPE_F32 ? 4 : 2;
    // Each thread reads back only what it wrote.
    float greatest = minus_infinity();
    EACH_IN_ROW(i) {
        const float score = x[i] * p.scale + (mask ? load_float(p.mask.type, mask + i * mask_step) : 0.0f);
        out[i] = score;
        greatest = fmaxf(greatest, score);
    }
    greatest = reduce_block(greatest, Max(), minus_infinity());
    if (greatest == minus_infinity()) greatest = 0.0f;
    float total = 0.0f;
    EACH_IN_ROW(i) total += out[i] = expf(out[i] - greatest);
    total = reduce_block(total, Sum(), 0.0f);
    const float scale = total == 0.0f ? 0.0f : 1.0f / total;
    EACH_IN_ROW(i) out[i] *= scale;
}

ROW_KERNEL void argmax(const ReduceParams p) {
    const float* x = at<const float>(row_of(p.x, block_row(p)));
    // The index is inverted, so that the first of equal values has the greatest key.
    unsigned long long best = 0;
    EACH_IN_ROW(i) best = max(best, static_cast<unsigned long long>(rank_of(x[i])) << 32 | ~i);
    best = reduce_block(best, Max(), 0ull);
    const bool all_nan = best >> 32 == 0;
    if (threadIdx.x == 0) *at<int32_t>(row_of(p.out, block_row(p))) = all_nan ? -1 : ~static_cast<int32_t>(best);
}

// Each thread offers the best of its own values. The block takes the best offer, and that thread's warp helps it
// to find its next one. So the row is read once, and a thousandth of it again in each round.
ROW_KERNEL void top_k(const TopParams p) {
    const RowIndex row = row_index(blockIdx.x, p.extent.n1, p.extent.n2);
    const float* x = at<const float>(row_of(p.x, row));
    float* out = at<float>(row_of(p.out, row));
    const uint32_t lane = threadIdx.x % WARP;
    unsigned long long offer = greatest_key(p, x, threadIdx.x, blockDim.x, ~0ull);
    for (uint32_t round = 0; round < p.count; ++round) {
        const unsigned long long best = reduce_block(offer, Max(), 0ull);
        const uint32_t winners = __ballot_sync(ALL_LANES, offer == best);
        if (!winners) continue;
        const uint32_t winner = threadIdx.x - lane + __ffs(winners) - 1, rank = best >> 32;
        const unsigned long long next =
            reduce_lanes(greatest_key(p, x, winner + lane * blockDim.x, WARP * blockDim.x, best), Max());
        if (threadIdx.x != winner) continue;
        offer = next;
        const uint32_t index = ~static_cast<uint32_t>(best);
        if (p.indices_only) {
            out[round] = __uint_as_float(index);
        } else {
            out[2 * round] = __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank);
            out[2 * round + 1] = index;
        }
    }
}
