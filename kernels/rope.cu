// Norms of heads, rotary position embedding, Hadamard transforms and KV cache writes, for several tensors in one launch.
#include "params/rope.h"
#include "rows.cuh"
#include "store_blocks.cuh"

// In f32 an angle is off by a hundredth of a radian at long contexts, so whole turns are removed in f64.
INLINE float2 rotation(const RopeJob& job, uint32_t token, uint32_t pair) {
    const uint64_t row = job.position_rows[pair / 32 % 4] >> pair % 32 * 2 & 3;
    double turns = at<const int32_t>(job.positions + row * job.position_stride)[token] * job.first_turns,
           power = job.ratio;
    for (uint32_t rest = pair; rest != 0; rest /= 2, power *= power) {
        if (rest % 2) turns *= power;
    }
    if (job.factors) turns /= at<const float>(job.factors)[pair];
    float sine, cosine;
    sincospif(2.0f * static_cast<float>(turns - rint(turns)), &sine, &cosine);
    return {cosine * job.magnitude, sine * job.magnitude};
}

// What an RMS norm multiplies a head by. Heads are short, so each warp works it out for itself, with no barrier.
INLINE float norm_scale(const RopeJob& job, const float* x) {
    float squares = 0.0f;
#pragma unroll 4
    for (uint32_t i = threadIdx.x % WARP; i < job.len; i += WARP) squares = fmaf(x[i], x[i], squares);
    return 1.0f / sqrtf(reduce_lanes(squares, Sum()) / job.len + job.eps);
}

// Consecutive threads hold a run. Each round leaves the values that lie `distance` apart with their sum and their
// difference. Every thread of the block must call this.
INLINE float hadamard(const RopeJob& job, float value) {
    __shared__ float values[ROPE_THREADS];
    for (uint32_t distance = 1; distance < job.hadamard; distance *= 2) {
        float other;
        if (distance < WARP) {
            other = __shfl_xor_sync(ALL_LANES, value, distance);
        } else {
            values[threadIdx.x] = value;
            __syncthreads();
            // A thread past the last run may have no partner.
            other = values[min(threadIdx.x ^ distance, blockDim.x - 1)];
            __syncthreads();
        }
        value = threadIdx.x & distance ? __fsub_rn(other, value) : __fadd_rn(value, other);
    }
    return __fmul_rn(value, job.hadamard_scale);
}

// A block takes some heads of one token. A thread keeps its place in the head, and so its angle.
KERNEL void rope(const RopeParams p) {
    uint32_t j = 0;
    while (j + 1 < p.job_count && blockIdx.x >= p.jobs[j + 1].first_block) ++j;
    const RopeJob& job = p.jobs[j];
    const uint32_t runs = (job.heads + job.heads_per_block - 1) / job.heads_per_block;
    const auto [run, token, batch] = row_index(blockIdx.x - job.first_block, runs, job.tokens);
    const uint32_t row =
        job.indices ? row_named(job.index_type, job.indices, token, job.first_row, job.table_rows) : token;
    if (row == NO_ROW) return;
    const uint32_t first_head = run * job.heads_per_block, end = min(job.heads, first_head + job.heads_per_block);
    const uint32_t pairs = job.dims / 2;
    const float* gain = at<const float>(job.gain);

    // Threads past the end of a head still take part in its norm and its transform. A head that takes several rounds
    // has ROPE_THREADS, so no run of a transform is cut.
    for (uint32_t i = threadIdx.x; i - threadIdx.x < job.len; i += blockDim.x) {
        const bool second = job.neox ? i >= pairs : i % 2;
        const uint32_t pair = job.neox ? i - second * pairs : i / 2;
        const uint32_t partner = job.neox ? pair + !second * pairs : i ^ 1;
        const float2 turn = i < job.dims ? rotation(job, token, pair) : float2{};
#pragma unroll 1
        for (uint32_t head = first_head; head < end; ++head) {
            const float* x = at<const float>(row_of(job.x, head, token, batch));
            const float scale = gain ? norm_scale(job, x) : 1.0f;
            const auto input = [&](uint32_t place) { return gain ? x[place] * scale * gain[place] : x[place]; };
            float value = i < job.len ? input(i) : 0.0f;
            if (i < job.dims) value = fmaf(value, turn.x, input(partner) * (second ? turn.y : -turn.y));
            if (job.hadamard) value = hadamard(job, value);
            if (i >= job.len) continue;
            const uint64_t out = row_of(job.out, head, row, batch);
            const uint64_t offset = static_cast<uint64_t>(i) * (job.out_type == TYPE_F32 ? 4 : 2);
            if (job.out_type == TYPE_Q8_0) store_q8_0(out, i, value, job.indices);
            else if (job.out_type == TYPE_Q4_0) store_q4_0(out, i, value, job.indices);
            else store_value(job.out_type, out + offset, value, job.indices);
        }
    }
}
