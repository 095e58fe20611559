// The parameters of the kernels that carry state from token to token.
#pragma once

#include "tensors.h"

enum RecurrentGeometry {
    RECURRENT_THREADS = 128,
    // The tokens that one thread of a convolution takes.
    CONVOLUTION_TOKENS = 16,
    // The lanes that share a row of a delta net's state.
    DELTA_LANES = 8,
    // What delta_net takes: heads up to this long, up to this many tokens, and exactly this many taps.
    DELTA_NET_LEN = 128,
    DELTA_NET_TOKENS = 8,
    DELTA_NET_TAPS = 4,
    DELTA_NET_THREADS = 512,
    // The kernels that take a prompt in chunks: the tokens in one, the length of the keys, and a block's rows of state.
    DELTA_CHUNK_TOKENS = 16,
    DELTA_CHUNK_LEN = 128,
    DELTA_CHUNK_ROWS = 64,
    // The workspace that a chunk takes for each key head, and for each value head.
    DELTA_CHUNK_VECTORS_BYTES = 8192,
    DELTA_CHUNK_TERMS_BYTES = 1600,
};

// A pair of i32 for each token, `stride` bytes apart, as Graph::causal_conv_in_slots describes them. With no pairs,
// sequence i of the batch loads slot i before its first token, and stores it after its last.
typedef struct Slots {
    uint64_t pairs, stride;
    uint32_t count;
    uint32_t unused;
} Slots;

// x and out are [channels, tokens, batch], the kernel [kept + 1, channels] and the history [channels, kept, slots].
typedef struct ConvolutionParams {
    Rows x, kernel, history, out;
    // The bytes between two channels of the history.
    uint64_t history_step;
    Slots slots;
    uint32_t channels, tokens, kept;
    uint32_t activation;
} ConvolutionParams;

// The state is [len, value_len, heads, slots], and the rest are [.., heads, tokens, batch].
typedef struct DeltaParams {
    Rows q, k, v, gate, beta, state, out;
    Slots slots;
    uint32_t len, value_len, key_heads, tokens;
    float scale;
    uint32_t unused;
} DeltaParams;

// The vectors are [chunks, key heads, batch] in the workspace, and the terms [chunks, heads, batch].
typedef struct DeltaChunkParams {
    DeltaParams rule;
    uint64_t vectors, terms;
    uint32_t heads, chunks;
} DeltaChunkParams;

// x, the kernel and the history are as for a convolution, and their channels are the heads of q, then of k, then
// of v. The rest are as for the rule.
typedef struct DeltaNetParams {
    Rows x, kernel, history;
    uint64_t history_step;
    // Before their activations.
    Rows step, beta, gate;
    Rows state, out;
    Slots slots;
    // The bias and the rate have a value for each head, and the gain one for each place in a head.
    uint64_t step_bias, rate, gain;
    // One for each key head of each sequence.
    uint64_t counters;
    uint32_t len, key_heads, tokens;
    // A query or a key is divided by sqrt(squares + key_eps), or by key_floor if that is greater.
    float scale, key_eps, key_floor, eps;
    uint32_t unused;
} DeltaNetParams;

// The rule's v and out are both the net's out. It has no q, k, gate or beta.
typedef struct DeltaNetChunkParams {
    DeltaNetParams net;
    DeltaChunkParams chunks;
} DeltaNetChunkParams;
