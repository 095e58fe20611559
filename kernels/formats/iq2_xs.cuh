// iq2_xs. Block: an f16 factor, 32 pairs of bytes with a 9-bit index and seven signs, sixteen 4-bit scales.
// Planes: each group's low bytes of indices and its signs with their ninth bits, scales, factors.
#pragma once

#include "codebook.cuh"

static __device__ const auto IQ2_XS_CODEBOOK = points_of_eight(
#include "codebooks/iq2_xs.inc"
);

struct IQ2_XS : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 64 + 8;
    static constexpr int LOWEST = -43, HIGHEST = 43;
    static constexpr bool HALVES = true;
    static constexpr bool WHOLE_SCALES = true;

    struct Unit {
        uint4 groups;
        uint16_t scales, factor;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint16_t>(16, unit), row.read<uint16_t>(18, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        const uint32_t low = word(loaded.groups, 2 * g), signs = word(loaded.groups, 2 * g + 1);
        return decode(signs, loaded.scales >> 8 * g, loaded.factor,
                      [&](int k) { return point_index(low, k, signs >> (28 + k) & 1); });
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        const uint64_t pairs = load_4(block + 2 + 8 * g) | static_cast<uint64_t>(load_4(block + 6 + 8 * g)) << 32;
        return decode(packed_signs(pairs >> 9, 7, 16), load_1(block + 66 + g), load_2(block),
                      [&](int k) { return pairs >> 16 * k & 511; });
    }

    template <class Index> static INLINE Group decode(uint32_t signs, uint32_t scales, uint32_t factor, Index index) {
        const Group group = whole_scaled_group(from_f16(factor) * 0.125f, odd_scale(scales), odd_scale(scales >> 4));
        return with_eights(group, IQ2_XS_CODEBOOK.points, with_eighth_signs(signs), index);
    }
};
static_assert(IQ2_XS::BLOCK_BYTES == 74);
