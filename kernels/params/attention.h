// The parameters of the attention kernels.
#pragma once

#include "tensors.h"

enum AttentionGeometry {
    ATTENTION_THREADS = 256,
    // The keys of a tile, at most.
    ATTENTION_KEYS = 64,
    // The most rows of a block of attention_LEN, of attention_prefill_LEN, and of the latter while it gives a row
    // the bits that the former does.
    ATTENTION_DECODE_ROWS = 16,
    ATTENTION_PREFILL_ROWS = 128,
    ATTENTION_FEW_ROWS = 32,
    // The longest head for which a warp can keep 16 rows. Longer ones halve the last two counts.
    ATTENTION_LEN_OF_16_ROWS = 256,
    ATTENTION_LEN_OF_16_ROWS_ON_75 = 128,
    // A block's dynamic shared memory: so many bytes for each value of a head, but no more than the limit.
    ATTENTION_SHARED_PER_VALUE = 384,
    ATTENTION_SHARED_LIMIT = 98304,
    ATTENTION_SHARED_LIMIT_ON_75 = 63488,
    // The values of a result's row that one warp of attention_plain computes.
    ATTENTION_PLAIN_VALUES = 256,
    ATTENTION_MAX_SPLITS = 64,
};

typedef struct AttentionParams {
    Rows q, out;
    // If present, the result is multiplied by its sigmoid.
    Rows gate;
    // If present: for each of the batch, the cache's row of every key. Otherwise a key's row is its column in the mask.
    Rows rows;
    Tensor k, v, mask;
    uint64_t positions, ranges, range_stride, sinks;
    // With several splits: for each part of a row and each split, the unnormalised values, and the greatest score
    // with the total. The blocks that differ only in their split share a counter.
    uint64_t partial_values, partial_totals, counters;
    // With a soft cap, a product p scores soft_cap * tanh(p * scale). Without one, that is 0 and p scores p * scale.
    float scale, soft_cap;
    // Where there is none, each is 2^31, which no sequence exceeds.
    uint32_t window, ring;
    // The length of the runs of the result that get a Hadamard transform before the gate, or 1.
    uint32_t hadamard;
    uint32_t queries, heads;
    // How many blocks share the values of a row.
    uint32_t parts;
    uint32_t splits;
    // The splits that fill the card. A block of many rows takes more than these only for a long context.
    uint32_t filling_splits;
    uint32_t block_rows;
    // The length of the lists of rows, or else of the cache.
    uint32_t keys;
} AttentionParams;
