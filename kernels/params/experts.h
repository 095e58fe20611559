// The parameters of the kernels for mixtures of experts.
#pragma once

#include "rows.h"

enum ExpertsGeometry {
    MAX_MIX_ADDENDS = 4,
    EXPERTS_THREADS = 512,
    ROUTE_THREADS = 128,
};

// For each row of logits, `top` gives a row of indices, and each of those gets a share.
typedef struct RouteParams {
    TopParams top;
    Rows shares;
    // Whether the indices are there already.
    uint32_t is_chosen;
    // Whether the softmax is of all the logits, and not just of the chosen ones.
    uint32_t among_all;
} RouteParams;

// A row of indices for each token, and one of shares if the products are to be mixed. A token with one of its slots
// is a pair. The card has `held` experts, from `first` on.
typedef struct Choices {
    Rows indices, shares;
    uint64_t first;
    uint32_t held, chosen;
} Choices;

// out = the sum of each token's `chosen` rows of `products`, plus the addends.
typedef struct MixParams {
    Extent extent;
    Rows products, out;
    Rows addends[MAX_MIX_ADDENDS];
    uint32_t chosen;
    uint32_t unused;
} MixParams;

// One matrix and one row of bias for each expert that the card has.
typedef struct Bank {
    Rows weights, bias;
    uint32_t type;
    uint32_t unused;
} Bank;

// For each pair, out = share * (first bank * x), or the GLU of both banks' products. With `mix`, `out` is its products.
typedef struct ExpertsParams {
    Choices choices;
    Bank banks[2];
    Rows x, out;
    MixParams mix;
    uint64_t counters;
    uint32_t len, rows;
    // The rows that one block takes, and the lanes that share two of them.
    uint32_t block_rows, lanes_log2;
    uint32_t activation;
    // The shared memory that the vector takes as int8, and after that as f32. Either may be zero.
    uint32_t int8_bytes, float_bytes;
    uint32_t unused;
} ExpertsParams;

// A column of a tile: which of x's rows it is, where its product goes, and what that is multiplied by.
typedef struct Column {
    uint32_t vector, i1, i2;
    float share;
} Column;

// A run of the sorted columns that one expert takes. An `expert` of NO_ROW stands for all that the card lacks.
typedef struct ExpertTile {
    uint32_t expert, first, count;
} ExpertTile;

// Sorts the pairs by expert into `columns`, and cuts each expert's into tiles. Those that are left over get no
// expert and no columns.
typedef struct GroupParams {
    Choices choices;
    uint64_t columns, tiles;
    uint32_t pairs, tile_count, width_log2;
    // The rows of x that a token has: one, or one for each slot.
    uint32_t vectors;
} GroupParams;

// What makes a tile kernel multiply by experts.
typedef struct Groups {
    uint64_t columns, tiles;
    // Those of the weights and of the up matrices.
    Rows biases[2];
    // With it, the weights are up matrices, and `out` holds the gates' products until their GLU replaces them.
    uint32_t late_activation;
    uint32_t unused;
} Groups;

// What makes a decode kernel a router: it goes on to write its normed vectors, and the route of its products.
typedef struct Router {
    RouteParams route;
    Rows normed;
    uint64_t counters;
} Router;
