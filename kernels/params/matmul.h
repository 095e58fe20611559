// The parameters of the matmul kernels.
#pragma once

#include "experts.h"

enum MatmulGeometry {
    // The matrices that one launch takes.
    MAX_JOBS = 8,
    // A block of matvec_int8_1. The other decode kernels need more registers to issue all their loads first.
    MATVEC_THREADS = 640,
    VECTORS_THREADS = 512,
    // The most vectors that a block keeps in shared memory.
    MATVEC_VECTORS = 4,
    // It keeps them in strips. Quantised, those of all the vectors lie together, padded to an odd multiple of
    // STRIP_PADDING bytes.
    STRIP_LEN = 256,
    STRIP_BYTES = 320,
    STRIP_PADDING = 64,
    FLOAT_STRIP_BYTES = 1152,
    BATCH_THREADS = 256,
    BATCH_COLUMNS = 8,
    TILE_ROWS = 128,
    // The values of a row that the int8 tile kernels take at a time.
    STEP_LEN = 128,
    INT8_TILE_COLUMNS = 64,
    INT8_TILE_THREADS = 128,
    WIDE_TILE_COLUMNS = 256,
    WIDE_TILE_THREADS = 256,
    WIDE_TILE_BYTES = 81952,
    FLOAT_TILE_COLUMNS = 128,
    FLOAT_TILE_THREADS = 256,
    PLAIN_TILE = 64,
    PLAIN_TILE_THREADS = 256,
};

// What to_int8_steps gives the fast kernels for one step of a vector, beside its codes.
typedef struct StepScales {
    // One for each 32 values, or in the first two one for each 64.
    float scales[4];
    // For each two scales: takes away what those kernels' products have too much.
    float corrections[2];
} StepScales;

// Rewrites rows of f32 activations as a matmul kernel wants them.
typedef struct ActivationParams {
    Extent extent;
    Rows x;
    // With a weight, x is replaced by rms_norm(x) * weight.
    uint64_t norm_weight;
    uint64_t codes, scales;
    float eps;
    // For int8 in steps: the values that share a scale, 32 or 64.
    uint32_t span;
    // For e4m3: whether scales are rounded up to powers of two.
    uint32_t ue8m0;
    uint32_t unused;
} ActivationParams;

// out = weights * x + addends, or activation(weights * x) * (up * x).
typedef struct MatmulJob {
    Rows weights, up, out;
    Rows addends[2];
    uint32_t rows;
    // The tile that takes its first rows, or the one of its warps that does.
    uint32_t first;
    // The run of a matrix-vector kernel's warps that take turns at it, and the lanes that share a pair of rows.
    uint32_t first_warp, warps, lanes_log2;
    // Without an up matrix, both are that of the weights.
    uint32_t type, up_type;
    uint32_t unused;
} MatmulJob;

typedef struct MatmulParams {
    MatmulJob jobs[MAX_JOBS];
    Groups groups;
    Router router;
    Rows x;
    uint64_t norm_weight;
    // What an activations kernel wrote.
    uint64_t codes, scales;
    // With `splits` over 1, that many blocks share each tile's rows lengthwise, and leave their sums here.
    uint64_t partials, counters;
    uint32_t splits;
    // For the fast kernels: the vectors that `codes` has, padding included.
    uint32_t vectors;
    float eps;
    uint32_t job_count;
    uint32_t len, columns, n2;
    // The matrices of x that share one of the weights, along dimensions 2 and 3.
    uint32_t share2, share3;
    // For the kernels whose matrices are all alike.
    uint32_t type, packed;
    uint32_t activation;
    // For the decode kernels: the shared memory that their vectors take.
    uint32_t kept_bytes;
    uint32_t unused;
} MatmulParams;
