// q6_k. Block: 128 bytes of low nibbles, 64 bytes of high bit pairs, 16 signed scales, an f16 factor.
// Planes: three of codes, scales, factors.
//
// Sixteen codes take one word of each code plane, in two's complement. Codes 0 to 11 are the top six bits of the
// bytes, so a mask gives four times their value. Codes 12 to 15 are spread over the low two bits, highest first.
#pragma once

#include "group.cuh"

struct Q6_K : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 128 + 64 + 16 + 2;
    static constexpr int LOWEST = -128, HIGHEST = 124;
    static constexpr bool HALVES = true;
    static constexpr bool WHOLE_SCALES = true;

    struct Unit {
        uint4 codes[3];
        uint32_t scales;
        uint16_t factor;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {{row.stream(0, unit), row.stream(16, unit), row.stream(32, unit)},
                row.read<uint32_t>(48, unit),
                row.read<uint16_t>(52, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        Group group = with_scales(loaded.scales, 2 * g, loaded.factor);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            uint32_t spread = 0;
#pragma unroll
            for (int i = 0; i < 3; ++i) {
                const uint32_t bytes = word(loaded.codes[i], 2 * g + h);
                group.codes[4 * h + i] = bytes & 0xfc * EACH_BYTE;
                spread = i == 0 ? bytes : choose_bits(3 * EACH_BYTE, bytes, 4 * spread);
            }
            group.codes[4 * h + 3] = 4 * spread & 0xfc * EACH_BYTE;
        }
        return group;
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        Group group = with_scales(load_2(block + 192 + 2 * g), 0, load_2(block + 208));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t low = load_4(block + g / 4 * 64 + g % 2 * 32 + 4 * i) >> (g & 2) * 2 & LOW_NIBBLES;
            const uint32_t high = load_4(block + 128 + g / 4 * 32 + 4 * i) >> g % 4 * 2 & 3 * EACH_BYTE;
            group.codes[i] = (low << 2 | high << 6) ^ 0x80 * EACH_BYTE;
        }
        return group;
    }

    static INLINE Group with_scales(uint32_t scales, int first, uint32_t factor) {
        return whole_scaled_group(from_f16(factor) * 0.25f, signed_byte(scales, first), signed_byte(scales, first + 1));
    }
};
static_assert(Q6_K::BLOCK_BYTES == 210);
