// Ops that compute each value from the values in the same place.
#include "activate.cuh"
#include "params/rows.h"
#include "rows.cuh"

INLINE float apply(const ElementwiseParams& p, float a, float b) {
    switch (p.function) {
    case FUNCTION_ADD: return a + b;
    case FUNCTION_SUB: return a - b;
    case FUNCTION_MUL: return a * b;
    case FUNCTION_DIV: return a / b;
    case FUNCTION_SCALE: return a * p.scale + p.bias;
    case FUNCTION_CLAMP: return clamped(a, p.scale, p.bias);
    default: return p.b.rows.data ? glu(p.function, a, b) : activate(p.function, a);
    }
}

KERNEL void elementwise(const ElementwiseParams p) {
    if (my_row() >= p.extent.rows) return;
    const RowIndex index = row_index(my_row(), p.extent.n1, p.extent.n2);
    const float* a = at<const float>(row_of(p.a, index));
    const uint64_t b = p.b.rows.data ? repeated_row_of(p.b, index) : 0;
    float* out = at<float>(row_of(p.out, index));
    EACH_VALUE(i, p.extent.len) out[i] = apply(p, a[i], b ? at<const float>(b)[repeated(i, p.b.shape[0])] : 1.0f);
}

// Adds the terms from left to right.
KERNEL void sum_terms(const SumParams p) {
    if (my_row() >= p.extent.rows) return;
    const RowIndex index = row_index(my_row(), p.extent.n1, p.extent.n2);
    EACH_VALUE(i, p.extent.len) {
        float sum = at<const float>(row_of(p.terms[0], index))[i];
#pragma unroll
        for (int term = 1; term < MAX_TERMS; ++term) {
            if (p.terms[term].data) sum += at<const float>(row_of(p.terms[term], index))[i];
        }
        at<float>(row_of(p.out, index))[i] = sum;
    }
}
