// iq2_xxs. Block: an f16 factor, then for each group four indices, four runs of seven signs and a 4-bit scale.
// Planes: each group's indices and its signs with the scale, factors.
#pragma once

#include "codebook.cuh"

static __device__ const auto IQ2_XXS_CODEBOOK = points_of_eight(
#include "codebooks/iq2_xxs.inc"
);

struct IQ2_XXS : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 64;
    static constexpr int LOWEST = -43, HIGHEST = 43;

    struct Unit {
        uint4 groups;
        uint16_t factor;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint16_t>(16, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        return decode(word(loaded.groups, 2 * g), word(loaded.groups, 2 * g + 1), loaded.factor);
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        return decode(load_4(block + 2 + 8 * g), packed_sevens(load_4(block + 6 + 8 * g)), load_2(block));
    }

    static INLINE Group decode(uint32_t indices, uint32_t signs, uint32_t factor) {
        return with_eights(scaled_group(from_f16(factor) * 0.125f * odd_scale(signs >> 28)), IQ2_XXS_CODEBOOK.points,
                           with_eighth_signs(signs), [&](int k) { return point_index(indices, k); });
    }
};
static_assert(IQ2_XXS::BLOCK_BYTES == 66);
