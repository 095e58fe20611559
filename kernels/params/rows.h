// The parameters of the kernels on each value or each row.
#pragma once

#include "tensors.h"

enum RowsGeometry {
    MAX_TERMS = 4,
};

// out = function(a, b). With a b, an activation stands for the GLU that it gates. A clamp is from scale to bias.
typedef struct ElementwiseParams {
    Extent extent;
    Rows a;
    Tensor b;
    Rows out;
    uint32_t function;
    float scale, bias;
    uint32_t unused;
} ElementwiseParams;

typedef struct SumParams {
    Extent extent;
    Rows terms[MAX_TERMS];
    Rows out;
} SumParams;

// For the kernels that give a block to each row.
typedef struct ReduceParams {
    Extent extent;
    Rows x, out;
    Tensor mask;
    uint64_t weight, bias;
    float scale, eps;
    uint32_t centred;
    // For l2_norm: divide by the row's length, or by eps if that is greater.
    uint32_t by_length;
} ReduceParams;

// Copy, get_rows (`gather`) and set_rows (`scatter`). Index `first_row` names the first of `table_rows`.
typedef struct CopyParams {
    Extent extent;
    Tensor from, to, indices;
    uint64_t from_step, to_step;
    uint64_t first_row;
    uint32_t table_rows;
    uint32_t gather, scatter;
    // For copy_bytes: the size of a piece.
    uint32_t width;
} CopyParams;

// Rows of values give rows of `count` pairs, each a value and its index.
typedef struct TopParams {
    Extent extent;
    Rows x, out;
    uint32_t count;
    // The index of a row's first value.
    uint32_t first;
    // Whether x holds such pairs itself. The extent then counts pairs.
    uint32_t of_pairs;
    // Whether out has i32 indices in place of pairs.
    uint32_t indices_only;
} TopParams;
