// iq3_xxs. Block: an f16 factor, 64 indices, then for each group four runs of seven signs and a 4-bit scale.
// Planes: indices, signs with scales, factors.
#pragma once

#include "codebook.cuh"

static __device__ const auto IQ3_XXS_CODEBOOK = points_of_four(
#include "codebooks/iq3_xxs.inc"
    , 0x3e342c241c140c04);

struct IQ3_XXS : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 64 + 32;
    static constexpr int LOWEST = -62, HIGHEST = 62;

    struct Unit {
        uint4 indices;
        uint2 signs;
        uint16_t factor;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint2>(16, unit), row.read<uint16_t>(24, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        return decode(g == 0 ? loaded.signs.x : loaded.signs.y, loaded.factor,
                      [&](int i) { return point_index(word(loaded.indices, 2 * g + i / 4), i % 4); });
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        return decode(packed_sevens(load_4(block + 66 + 4 * g)), load_2(block),
                      [&](int i) { return load_1(block + 2 + 8 * g + i); });
    }

    template <class Index> static INLINE Group decode(uint32_t signs, uint32_t factor, Index index) {
        return with_fours<false>(scaled_group(from_f16(factor) * 0.25f * odd_scale(signs >> 28)),
                                 IQ3_XXS_CODEBOOK.points, with_eighth_signs(signs), index);
    }
};
static_assert(IQ3_XXS::BLOCK_BYTES == 98);
