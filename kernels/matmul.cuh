// What all matmul kernels share: finding a matrix of the batch, and finishing a result.
#pragma once

#include "activate.cuh"
#include "params/matmul.h"

// One matrix of x, and the matrix of weights that it meets.
struct Batch {
    uint32_t index, i2, i3, w2, w3;
};

INLINE Batch my_batch(const MatmulParams& p) {
    if (blockIdx.z == 0 || p.splits > 1) return {};
    const uint32_t i2 = blockIdx.z % p.n2, i3 = blockIdx.z / p.n2;
    return {blockIdx.z, i2, i3, i2 / p.share2, i3 / p.share3};
}

INLINE uint64_t weight_row(const Rows& weights, uint32_t row, const Batch& batch) {
    return row_of(weights, row, batch.w2, batch.w3);
}

INLINE void store_product(const MatmulJob& job, uint32_t row, uint32_t column, const Batch& batch, float value) {
#pragma unroll
    for (const Rows& addend : job.addends) {
        if (addend.data) value = __fadd_rn(value, at<const float>(row_of(addend, column, batch.i2, batch.i3))[row]);
    }
    at<float>(row_of(job.out, column, batch.i2, batch.i3))[row] = value;
}
