// Works out all of a chunk that doesn't depend on the state. A block takes one chunk of one key head.
#pragma once

#include "delta_chunk.cuh"

static_assert(RECURRENT_THREADS == CHUNK * KEY_TILES);

INLINE uint32_t my_chunk() { return blockIdx.x; }
INLINE uint32_t my_key_head() { return blockIdx.y; }

// A load for a token past the last repeats the last. Such tokens are runs of their own, which nothing takes.
INLINE uint32_t loaded_token(const DeltaParams& p, uint32_t place) { return min(my_chunk() * CHUNK + place, p.tokens - 1); }

struct PrepareShared {
    ChunkVectors vectors;
    float query_units[CHUNK], key_units[CHUNK];
    // Each query's product with each key, and each key's, without their units.
    float products[2][CHUNK][CHUNK + 1];
};

// A thread's 16 values of one token's query or key.
struct VectorPart {
    float4 values[4];

    INLINE static uint32_t token() { return threadIdx.x / KEY_TILES; }
    INLINE static uint32_t tile() { return threadIdx.x % KEY_TILES; }

    INLINE explicit VectorPart(const float* row) {
        UNROLLED(i, 4) values[i] = reinterpret_cast<const float4*>(row)[4 * tile() + i];
    }

    // Reduces `of(value)` over the whole vector.
    template <class Of, class Op> INLINE auto reduce(Of of, Op op) const {
        decltype(of(0.0f)) all = 0;
        UNROLLED(i, 4) all = op(all, op(op(of(values[i].x), of(values[i].y)), op(of(values[i].z), of(values[i].w))));
        return reduce_lanes<KEY_TILES>(all, op);
    }

    // Stores the vector times `factor`. One that isn't finite becomes zeros with a unit of NaN: a product would spread
    // its values to the chunk's other sequences, even at a weight of zero.
    INLINE void store(HalfTile (&tiles)[KEY_TILES], float (&units)[CHUNK], float factor) const {
        const float peak = __uint_as_float(reduce([](float x) { return __float_as_uint(fabsf(x)); }, Max()));
        const Unit unit(peak);
        uint32_t words[2][4];
        UNROLLED(i, 4) {
            words[0][i] = isfinite(peak) ? unit.pair(values[i].x, values[i].y) : 0;
            words[1][i] = isfinite(peak) ? unit.pair(values[i].z, values[i].w) : 0;
        }
        UNROLLED(h, 2) tiles[tile()].halves[h][token()] = {words[h][0], words[h][1], words[h][2], words[h][3]};
        if (tile() == 0) units[token()] = isfinite(peak) ? unit.value * factor : peak - peak;
    }
};

// The first warp takes the queries, and the second the keys.
INLINE void multiply_by_keys(PrepareShared& shared) {
    const uint32_t warp = threadIdx.x / WARP;
    if (warp >= 2) return;
    SumTile products;
    UNROLLED(tile, KEY_TILES) {
        uint32_t a[4];
        (warp == 0 ? shared.vectors.queries : shared.vectors.keys)[tile].load_rows(a);
        products.add_by_rows(a, shared.vectors.keys[tile]);
    }
    EACH_SUM(r, c) shared.products[warp][products.row(r)][products.column(c)] = products(r, c);
}

// Gives the row's unit.
INLINE float store_row(HalfTile& tile, uint32_t row, const float (&values)[CHUNK]) {
    float peak = 0.0f;
    UNROLLED(i, CHUNK) peak = fmaxf(peak, fabsf(values[i]));
    const Unit unit(peak);
    UNROLLED(h, 2) {
        const auto pair = [&](uint32_t i) { return unit.pair(values[8 * h + 2 * i], values[8 * h + 2 * i + 1]); };
        tile.halves[h][row] = {pair(0), pair(1), pair(2), pair(3)};
    }
    return unit.value;
}

struct Gates {
    float log_decay, beta;
};

// Half a warp takes a value head, with a lane for each token. Other runs are left out by choice and never by a factor of
// zero, so their NaNs stay with them.
INLINE void store_terms(ChunkTerms* terms, const PrepareShared& shared, SlotUse use, Gates gates, float scale) {
    const uint32_t token = threadIdx.x % CHUNK;
    const Runs runs(use);
    const uint32_t first = runs.first(token), last = runs.last(token);
    const auto of_token = [](float value, uint32_t other) { return __shfl_sync(ALL_LANES, value, other, CHUNK); };
    const auto is_seen = [&](uint32_t other) { return other >= first && other <= token; };
    const float key_unit = shared.key_units[token], of_value = gates.beta * key_unit, of_key = of_value * key_unit;

    // Logarithms are summed outwards from the token. Differences of running sums would lose a weak decay after a strong.
    float system[CHUNK], mix[CHUNK], log_before = 0.0f, log_after = 0.0f;
    UNROLLED(back, CHUNK) {
        const uint32_t other = CHUNK - 1 - back;
        const float decay = __expf(log_before), log_decay = of_token(gates.log_decay, other);
        mix[other] = is_seen(other) ? decay * shared.products[0][token][other] : 0.0f;
        system[other] = is_seen(other) ? decay * (of_key * shared.products[1][token][other]) : 0.0f;
        if (is_seen(other)) log_before += log_decay;
        if (other > token && other <= last) log_after += log_decay;
    }

    // This token's row of the inverse of the system, whose diagonal counts as ones, by substitution from the right.
    float solve[CHUNK];
    UNROLLED(other, CHUNK) solve[other] = other == token ? 1.0f : 0.0f;
    UNROLLED(back, CHUNK) {
        const uint32_t known = CHUNK - 1 - back;
        if (!is_seen(known)) solve[known] = 0.0f;
        UNROLLED(other, CHUNK) {
            if (other < known) solve[other] = fmaf(-solve[known], of_token(system[other], known), solve[other]);
        }
    }

    if (!terms) return;
    const float decay_before = expf(log_before), of_query = scale * shared.query_units[token];
    terms->of_value[token] = of_value;
    terms->of_recalled[token] = of_key * decay_before;
    terms->solve_unit[token] = store_row(terms->solve, token, solve);
    terms->of_queried[token] = of_query * decay_before;
    terms->of_mixed[token] = of_query * store_row(terms->mix, token, mix);
    terms->decay_before[token] = decay_before;
    terms->decay_after[token] = expf(log_after);
    terms->uses[token] = use;
}

// Follows the block's stores of its queries and keys. `gates_of(head, token)` gives a value head's Gates.
template <class GatesOf> INLINE void finish_chunk(const DeltaChunkParams& p, PrepareShared& shared, GatesOf gates_of) {
    const DeltaParams& rule = p.rule;
    const uint32_t place = threadIdx.x % CHUNK, token = loaded_token(rule, place);
    SlotUse use = slot_use(rule.slots, token, rule.tokens, my_sequence());
    if (my_chunk() * CHUNK + place >= rule.tokens) use = {ZEROS, -1};
    __syncthreads();
    multiply_by_keys(shared);
    UNROLLED(round, sizeof(ChunkVectors) / sizeof(uint4) / RECURRENT_THREADS) {
        const uint32_t i = round * RECURRENT_THREADS + threadIdx.x;
        at<uint4>(vectors_of(p, my_chunk(), my_key_head()))[i] = reinterpret_cast<const uint4*>(&shared.vectors)[i];
    }
    __syncthreads();
    // A half that has no head left still takes part in its warp's shuffles.
    const uint32_t step = RECURRENT_THREADS / CHUNK * rule.key_heads;
    const uint32_t first_head = my_key_head() + threadIdx.x / CHUNK * rule.key_heads;
    for (uint32_t head = first_head; __any_sync(ALL_LANES, head < p.heads); head += step) {
        ChunkTerms* terms = head < p.heads ? at<ChunkTerms>(terms_of(p, my_chunk(), head)) : nullptr;
        store_terms(terms, shared, use, terms ? gates_of(head, token) : Gates{}, rule.scale);
    }
}
