// The decode kernels for packed block formats, which keep the vectors in shared memory as int8. Each number of
// vectors has a file, and so is loaded only if it is used.
//
// Matrices of f32, f16 and bf16 can share the launch. Beside block formats they are usually those that are sensitive
// to rounding, such as a delta net's gates, so they meet the vectors in f32, from global memory.
#pragma once

#include "dot_int8.cuh"
#include "matvec_decode.cuh"

constexpr uint32_t STRIP_GROUPS = STRIP_LEN / GROUP_LEN;

// STRIP_LEN values of one vector.
struct Strip {
    // By half and then by slot_of(group).
    uint4 codes[2][STRIP_GROUPS];
    GroupScale groups[STRIP_GROUPS];
};
static_assert(sizeof(Strip) == STRIP_BYTES);

// Eight lanes read either the groups of one strip, or every second group of two strips. With the even groups
// first, and strips an odd multiple of 64 bytes apart, they read different banks in both cases.
INLINE uint32_t slot_of(uint32_t group) { return group / 2 + group % 2 * (STRIP_GROUPS / 2); }

// The whole warp must call it, with the strip's values in the order of its lanes.
INLINE void keep_quantised(Strip& strip, const Eight& eight) {
    const uint32_t lane = threadIdx.x % WARP;
    const Quantized result = quantize_eight(eight);
    reinterpret_cast<uint2*>(&strip.codes[lane / 2 % 2][slot_of(lane / 4)])[lane % 2] = result.codes;
    if (lane % 4 == 0) strip.groups[lane / 4] = result.group;
}

template <int VECTORS> union Strips {
    Strip of[VECTORS];
    uint8_t padded[VECTORS * STRIP_BYTES | STRIP_PADDING];
};

// Where a lane's next unit meets the first vector. Teams are multiples of eight lanes, or have a lane for every unit.
// So a lane keeps its place in a strip and in a block, and what follows from that place is computed once.
struct Cursor {
    const uint4* codes;
    const GroupScale* groups;
    uint32_t lane;

    INLINE Cursor after(uint32_t bytes) const {
        return {reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(codes) + bytes),
                reinterpret_cast<const GroupScale*>(reinterpret_cast<const char*>(groups) + bytes), lane};
    }

    template <class Format> INLINE void read_scales(GroupScale (&scales)[Format::UNIT_GROUPS]) const {
        // With two groups to a unit, their scales are as far into their plane as the codes are into theirs.
        const float4* both = reinterpret_cast<const float4*>(codes + 2 * STRIP_GROUPS);
        if constexpr (Format::UNIT_GROUPS == 1) {
            scales[0] = *groups;
        } else if constexpr (Format::HAS_OFFSET && !Format::HALVES) {
            scales[0] = {both->x, both->y};
            scales[1] = {both->z, both->w};
        } else {
            // These formats need no sums. Unless the load is volatile, ptxas cuts it into two of four bytes, which
            // reach a quarter of the banks and take twice the time.
            asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(scales[0].scale), "=f"(scales[0].sum), "=f"(scales[1].scale), "=f"(scales[1].sum)
                         : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(both))));
        }
    }
};

// COUNT units of both rows, `lanes` apart, whose activations are `step` bytes apart. All loads are issued before the
// first is used.
template <class Format, int COUNT, int VECTORS>
INLINE void add_units(const PackedRow (&rows)[2], uint32_t& unit, uint32_t lanes, Cursor& cursor, uint32_t step,
                      float (&sums)[VECTORS][2]) {
    typename Format::Unit loaded[COUNT][2];
#pragma unroll
    for (int u = 0; u < COUNT; ++u, unit += lanes) {
        loaded[u][0] = Format::load(rows[0], unit);
        loaded[u][1] = Format::load(rows[1], unit);
    }
#pragma unroll
    for (int u = 0; u < COUNT; ++u, cursor = cursor.after(step)) {
        GroupScale scales[VECTORS][Format::UNIT_GROUPS];
#pragma unroll
        for (int c = 0; c < VECTORS; ++c) cursor.after(c * STRIP_BYTES).read_scales<Format>(scales[c]);
#pragma unroll
        for (int g = 0; g < Format::UNIT_GROUPS; ++g) {
            const Group w[2] = {Format::unpack(loaded[u][0], cursor.lane, g),
                                Format::unpack(loaded[u][1], cursor.lane, g)};
#pragma unroll
            for (int c = 0; c < VECTORS; ++c) {
                const uint4* codes = cursor.after(c * STRIP_BYTES).codes + slot_of(g);
                const Activations x = {{codes[0], codes[STRIP_GROUPS]}, scales[c][g]};
                sums[c][0] = add_product<Format>(sums[c][0], w[0], x);
                sums[c][1] = add_product<Format>(sums[c][1], w[1], x);
            }
        }
    }
}

// `lane` is the team's lane, give or take a multiple of eight.
template <class Format, uint32_t TYPE, int VECTORS>
INLINE void dot_blocks(uint32_t len, const uint64_t (&data)[2], const Strips<VECTORS>* strips, const Team& team,
                       uint32_t lane, float (&sums)[VECTORS][2]) {
    // 64 values of each row at a time keep enough bytes in flight.
    constexpr uint32_t GROUPS = Format::UNIT_GROUPS, COUNT = 2 / GROUPS, STRIP_UNITS = STRIP_GROUPS / GROUPS;
    const uint32_t units = len / (GROUP_LEN * GROUPS), step = team.lanes / STRIP_UNITS * sizeof(*strips);
    const PackedRow rows[2] = {{data[0], units}, {data[1], units}};
    // What every format derives from the lane would be computed once and held, and several vectors leave no registers
    // for that. So the compiler is told that the lane may have changed.
    if constexpr (VECTORS > 1) asm volatile("" : "+r"(lane));
    const Strip& strip = strips[team.lane / STRIP_UNITS].of[0];
    const uint32_t place = lane % STRIP_UNITS;
    Cursor cursor = {strip.codes[0] + (GROUPS == 1 ? slot_of(place) : place), strip.groups + place * GROUPS, lane};
    const uint32_t end = units - min((COUNT - 1) * team.lanes, units);
    uint32_t unit = team.lane;
#pragma unroll 1
    while (unit < end) {
        name_loop<TYPE>();
        add_units<Format, COUNT>(rows, unit, team.lanes, cursor, step, sums);
    }
    if (COUNT == 2 && unit < units) add_units<Format, 1>(rows, unit, team.lanes, cursor, step, sums);
}

template <int VECTORS> INLINE void matvec_int8(const MatmulParams& p) {
    auto* strips = reinterpret_cast<Strips<VECTORS>*>(shared_vectors);
    const Columns columns = my_columns<VECTORS>(p);
    const auto keep = [&](uint32_t s, int c, const Eight& eight) { keep_quantised(strips[s].of[c], eight); };
    const float scale = keep_vectors<VECTORS>(p, columns, keep);

    const auto dot = [&](uint32_t type, const uint64_t (&data)[2], const Team& team, float (&sums)[VECTORS][2]) {
#define BLOCKS(Format, name) \
    case TYPE_##Format: return dot_blocks<Format, TYPE_##Format>(p.len, data, strips, team, threadIdx.x, sums);
#define FLOATS(Format, name) \
    case TYPE_##Format:      \
        return dot_global<Format>(p, {{data[0], data[1]}, p.len, type}, columns, team, sums);
        switch (type) {
            EACH_FORMAT(BLOCKS)
            EACH_PLAIN_FLOAT(FLOATS)
        default: __builtin_unreachable();
        }
#undef BLOCKS
#undef FLOATS
    };
    multiply_pairs<VECTORS, true>(p, {}, columns, scale, dot);
}

#define MATVEC_INT8(vectors, threads) \
    KERNEL __launch_bounds__(threads, 1) void matvec_int8_##vectors(const MatmulParams p) { matvec_int8<vectors>(p); }
