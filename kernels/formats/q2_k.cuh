// q2_k. Block: 16 bytes that each hold a 4-bit scale and minimum, 64 bytes of codes, two f16 factors.
// Planes: codes (byte i of a unit holds its codes i, i + 16, i + 32 and i + 48), scales with minima, factors.
#pragma once

#include "group.cuh"

struct Q2_K : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 16 + 64 + 4;
    static constexpr int LOWEST = 0, HIGHEST = 3;
    static constexpr bool HAS_OFFSET = true;
    static constexpr bool HALVES = true;

    struct Unit {
        uint4 codes;
        uint32_t scales, factors;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint32_t>(16, unit), row.read<uint32_t>(20, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        Group group = with_scales(loaded.scales >> 16 * g, loaded.factors);
#pragma unroll
        for (int i = 0; i < 8; ++i) group.codes[i] = word(loaded.codes, i % 4) >> (4 * g + i / 4 * 2) & 3 * EACH_BYTE;
        return group;
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        Group group = with_scales(load_2(block + 2 * g), load_4(block + 80));
#pragma unroll
        for (int i = 0; i < 8; ++i)
            group.codes[i] = load_4(block + 16 + g / 4 * 32 + 4 * i) >> g % 4 * 2 & 3 * EACH_BYTE;
        return group;
    }

    static INLINE Group with_scales(uint32_t scales, uint32_t factors) {
        const float scale = from_f16(factors), minimum = -from_high_f16(factors);
        return {{},
                {scale * (scales & 15), scale * (scales >> 8 & 15)},
                {minimum * (scales >> 4 & 15), minimum * (scales >> 12 & 15)}};
    }
};
static_assert(Q2_K::BLOCK_BYTES == 84);
