// Takes a delta net's state through the chunks of a prompt, on tensor cores. delta_chunk.cuh has the formulas.
//
// A warp holds 16 rows of one head's state in registers, in f32. Rows don't depend on one another, so warps share only
// the chunk in shared memory, where the next one arrives meanwhile.
#include "delta_chunk.cuh"

static_assert(DELTA_CHUNK_ROWS == RECURRENT_THREADS / WARP * 16);

struct Chunk {
    ChunkVectors vectors;
    ChunkTerms terms;
};

INLINE uint32_t my_head() { return blockIdx.y; }

// The first of a lane's two rows, which are neighbours in memory.
INLINE uint32_t my_row() { return blockIdx.x * DELTA_CHUNK_ROWS + threadIdx.x / 4 * 2; }

template <class T> INLINE void start_copy(T& to, uint64_t from) {
    constexpr uint32_t PIECES = sizeof(T) / sizeof(uint4);
    UNROLLED(round, (PIECES + RECURRENT_THREADS - 1) / RECURRENT_THREADS) {
        const uint32_t i = round * RECURRENT_THREADS + threadIdx.x;
        if (PIECES % RECURRENT_THREADS == 0 || i < PIECES)
            copy_async(reinterpret_cast<uint4*>(&to) + i, from + i * sizeof(uint4));
    }
}

// The units of a lane's two rows, which run through some tiles.
struct RowUnits {
    Unit of_row[2];

    INLINE RowUnits(const SumTile* tiles, uint32_t count) {
        UNROLLED(r, 2) {
            float peak = 0.0f;
            UNROLLED(tile, count) {
                const auto size = [&](uint32_t c) { return fabsf(tiles[tile](r, c)); };
                peak = fmaxf(peak, fmaxf(fmaxf(size(0), size(1)), fmaxf(size(2), size(3))));
            }
            of_row[r] = Unit(reduce_lanes<4>(peak, Max()));
        }
    }

    INLINE float operator[](uint32_t r) const { return of_row[r].value; }

    // Makes one of the tiles the first operand of a product.
    INLINE void round(uint32_t (&a)[4], const SumTile& tile) const {
        UNROLLED(i, 4) a[i] = of_row[i % 2].pair(tile(i % 2, i / 2 * 2), tile(i % 2, i / 2 * 2 + 1));
    }
};

// A lone tile as the first operand of products.
struct Operand {
    RowUnits units;
    uint32_t a[4];

    INLINE explicit Operand(const SumTile& tile) : units(&tile, 1) { units.round(a, tile); }

    INLINE SumTile times_rows_of(const HalfTile& tile) const {
        SumTile products;
        products.add_by_rows(a, tile);
        EACH_SUM(r, c) products(r, c) *= units[r];
        return products;
    }
};

// The factors of a lane's four tokens.
struct Factors {
    float2 pairs[2];

    INLINE explicit Factors(const float (&all)[CHUNK]) {
        UNROLLED(i, 2) pairs[i] = *reinterpret_cast<const float2*>(all + SumTile::column(2 * i));
    }

    INLINE float operator[](uint32_t c) const { return c % 2 ? pairs[c / 2].y : pairs[c / 2].x; }
};

// The tokens from `first` to `last` of a chunk.
struct Run {
    uint32_t first, last;

    // Whether it has a lane's token `c`.
    INLINE bool has(uint32_t c) const { return SumTile::column(c) - first <= last - first; }
};

struct State {
    SumTile tiles[KEY_TILES];

    INLINE static float4* home(const DeltaParams& p, uint32_t r, int32_t slot) {
        return at<float4>(row_of(p.state, my_row() + r, my_head(), slot)) + threadIdx.x % 4;
    }

    INLINE void load(const DeltaParams& p, int32_t slot) {
        const float4* rows[2] = {home(p, 0, slot), home(p, 1, slot)};
        UNROLLED(r, 2) UNROLLED(tile, KEY_TILES) {
            const float4 four = slot == ZEROS ? float4{} : rows[r][4 * tile];
            SumTile& to = tiles[tile];
            to(r, 0) = four.x, to(r, 1) = four.y, to(r, 2) = four.z, to(r, 3) = four.w;
        }
    }

    INLINE void store(const DeltaParams& p, int32_t slot) const {
        float4* rows[2] = {home(p, 0, slot), home(p, 1, slot)};
        UNROLLED(r, 2) UNROLLED(tile, KEY_TILES) {
            const SumTile& from = tiles[tile];
            rows[r][4 * tile] = {from(r, 0), from(r, 1), from(r, 2), from(r, 3)};
        }
    }

    // Takes in a run's tokens, and gives their results. Other columns mean nothing.
    INLINE SumTile take_run(const Chunk& chunk, const SumTile& values, Run run) {
        const ChunkTerms& terms = chunk.terms;
        const auto in_run = [&](uint32_t c, float value) { return run.has(c) ? value : 0.0f; };

        const RowUnits units(tiles, KEY_TILES);
        SumTile recalled, queried;
        UNROLLED(tile, KEY_TILES) {
            uint32_t a[4];
            units.round(a, tiles[tile]);
            recalled.add_by_rows(a, chunk.vectors.keys[tile]);
            queried.add_by_rows(a, chunk.vectors.queries[tile]);
        }

        const Factors of_value(terms.of_value), of_recalled(terms.of_recalled);
        SumTile errors;
        EACH_SUM(r, c) errors(r, c) = in_run(c, of_value[c] * values(r, c) - of_recalled[c] * recalled(r, c) * units[r]);

        const Factors solve_unit(terms.solve_unit);
        SumTile changes = Operand(errors).times_rows_of(terms.solve);
        EACH_SUM(r, c) changes(r, c) = in_run(c, changes(r, c) * solve_unit[c]);

        const Factors of_queried(terms.of_queried), of_mixed(terms.of_mixed);
        SumTile results = Operand(changes).times_rows_of(terms.mix);
        EACH_SUM(r, c) results(r, c) = of_mixed[c] * results(r, c) + of_queried[c] * queried(r, c) * units[r];

        const Factors decay_after(terms.decay_after);
        EACH_SUM(r, c) changes(r, c) = in_run(c, changes(r, c) * decay_after[c]);
        add_along_keys(Operand(changes), chunk.vectors, terms.decay_before[run.last]);
        return results;
    }

    // The state itself is never a product's sum: tensor cores may truncate theirs, which would wear it away.
    INLINE void add_along_keys(const Operand& changes, const ChunkVectors& vectors, float decay) {
        UNROLLED(tile, KEY_TILES) {
            SumTile added;
            added.add_by_columns(changes.a, vectors.keys[tile]);
            EACH_SUM(r, c) tiles[tile](r, c) = fmaf(tiles[tile](r, c), decay, added(r, c) * changes.units[r]);
        }
    }
};

// A lane's two rows of its token `c` of a chunk, in v or in the result.
INLINE float2* place_in(const Rows& rows, uint32_t chunk, uint32_t c) {
    return at<float2>(row_of(rows, my_head(), chunk * CHUNK + SumTile::column(c), my_sequence()) + my_row() * sizeof(float));
}

// Without asynchronous copies, a chunk passes through registers on its way.
constexpr uint32_t RESIDENT_BLOCKS = __CUDA_ARCH__ >= 800 ? 3 : 2;

// The result may take the place of v: a thread writes only what it has itself read.
KERNEL __launch_bounds__(RECURRENT_THREADS, RESIDENT_BLOCKS) void delta_scan(const DeltaChunkParams p) {
    __shared__ Chunk chunks[2];
    const DeltaParams& rule = p.rule;
    const uint32_t key_head = my_head() % rule.key_heads;
    SumTile next_values;
    const auto fetch = [&](uint32_t index) {
        UNROLLED(c, 4) {
            const bool exists = index * CHUNK + SumTile::column(c) < rule.tokens;
            const float2 two = exists ? *place_in(rule.v, index, c) : float2{};
            next_values(0, c) = two.x, next_values(1, c) = two.y;
        }
        start_copy(chunks[index % 2].vectors, vectors_of(p, index, key_head));
        start_copy(chunks[index % 2].terms, terms_of(p, index, my_head()));
        end_copies();
    };

    State state;
    fetch(0);
#pragma unroll 1
    for (uint32_t index = 0; index < p.chunks; ++index) {
        wait_for_copies<0>();
        __syncthreads();
        const SumTile values = next_values;
        if (index + 1 < p.chunks) fetch(index + 1);

        const Chunk& chunk = chunks[index % 2];
        const Runs runs(chunk.terms.uses[threadIdx.x % CHUNK]);
        const uint32_t tokens = min(CHUNK, rule.tokens - index * CHUNK);
#pragma unroll 1
        for (Run run = {}; run.first < tokens; run.first = run.last + 1) {
            run.last = runs.last(run.first);
            const int32_t load = chunk.terms.uses[run.first].load, store = chunk.terms.uses[run.last].store;
            if (load != TOKEN_BEFORE) state.load(rule, load);
            const SumTile results = state.take_run(chunk, values, run);
            UNROLLED(c, 4) {
                if (run.has(c)) *place_in(rule.out, index, c) = {results(0, c), results(1, c)};
            }
            if (store >= 0) state.store(rule, store);
        }
    }
}
