// iq2_s. Block: an f16 factor, the low bytes of 32 indices, 32 bytes of signs, the indices' high two bits, sixteen
// 4-bit scales. Planes: each group's low bytes and signs, its high bits and scales, factors.
#pragma once

#include "codebook.cuh"

static __device__ const auto IQ2_S_CODEBOOK = points_of_eight(
#include "codebooks/iq2_s.inc"
);

struct IQ2_S : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 32 + 32 + 8 + 8;
    static constexpr int LOWEST = -43, HIGHEST = 43;
    static constexpr bool HALVES = true;
    static constexpr bool WHOLE_SCALES = true;

    struct Unit {
        uint4 groups;
        uint32_t high_and_scales;
        uint16_t factor;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint32_t>(16, unit), row.read<uint16_t>(20, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        const uint32_t high = loaded.high_and_scales >> 16 * g;
        return decode(word(loaded.groups, 2 * g), high, word(loaded.groups, 2 * g + 1), high >> 8, loaded.factor);
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        return decode(load_4(block + 2 + 4 * g), load_1(block + 66 + g), packed_signs(load_4(block + 34 + 4 * g), 8, 8),
                      load_1(block + 74 + g), load_2(block));
    }

    static INLINE Group decode(uint32_t low, uint32_t high, uint32_t signs, uint32_t scales, uint32_t factor) {
        const Group group = whole_scaled_group(from_f16(factor) * 0.125f, odd_scale(scales), odd_scale(scales >> 4));
        return with_eights(group, IQ2_S_CODEBOOK.points, signs,
                           [&](int k) { return point_index(low, k, high >> 2 * k & 3); });
    }
};
static_assert(IQ2_S::BLOCK_BYTES == 82);
