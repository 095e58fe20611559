// Types, functions and tensors, as every kernel is told of them.
#pragma once

// bindgen is given no system headers.
#ifdef __CUDACC__
#include <stdint.h>
#else
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
#endif

enum Type {
    TYPE_F32,
    TYPE_F16,
    TYPE_BF16,
    TYPE_I8,
    TYPE_I16,
    TYPE_I32,
    TYPE_I64,
    TYPE_FP8,
    TYPE_FP8_UE8M0,
    // The block formats follow, in the order of their list in formats/all.cuh.
    TYPE_FIRST_BLOCK,
};

// Both sides assert these against their own description of each format.
enum BlockBytes {
    BYTES_FP8 = 132,
    BYTES_FP8_UE8M0 = 129,
};

enum Function {
    FUNCTION_NONE,
    FUNCTION_ADD,
    FUNCTION_SUB,
    FUNCTION_MUL,
    FUNCTION_DIV,
    FUNCTION_SCALE,
    FUNCTION_SILU,
    FUNCTION_GELU,
    FUNCTION_RELU,
    FUNCTION_SIGMOID,
    FUNCTION_TANH,
    FUNCTION_SOFTPLUS,
    FUNCTION_EXP,
    FUNCTION_LOG,
    FUNCTION_SQRT,
    FUNCTION_GELU_ERF,
    FUNCTION_CLAMP,
    FUNCTION_CLAMPED_SWIGLU,
};

// A tensor with contiguous rows, and the strides of its dimensions 1 to 3.
typedef struct Rows {
    uint64_t data;
    uint64_t stride[3];
} Rows;

// Rows whose type is only known at run time. They repeat along dimensions 1 to 3 where they are too short.
typedef struct Tensor {
    Rows rows;
    uint32_t shape[4];
    uint32_t type;
    uint32_t packed;
} Tensor;

// The values that a launch covers: `rows` rows of `len`, with n1 and n2 the sizes of dimensions 1 and 2.
typedef struct Extent {
    uint32_t len, n1, n2, rows;
} Extent;
