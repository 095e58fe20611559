// q3_k. Block: 32 bytes of third bits, 64 bytes of 2-bit codes, sixteen 6-bit scales, an f16 factor.
// Planes: 2-bit codes as for q2_k, third bits by word, the low nibbles of scales, factors, the high bits of scales.
#pragma once

#include "group.cuh"

struct Q3_K : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 32 + 64 + 12 + 2;
    static constexpr int LOWEST = -128, HIGHEST = 96;
    static constexpr bool HALVES = true;
    static constexpr bool WHOLE_SCALES = true;

    struct Unit {
        uint4 codes;
        uint2 third;
        uint16_t scales_low, factor;
        uint8_t scales_high;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint2>(16, unit), row.read<uint16_t>(24, unit),
                row.read<uint16_t>(26, unit / 4), row.read<uint8_t>(26, row.units / 2 + unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        const auto scale = [&](int i) { return multiple(loaded.scales_low >> 4 * i, loaded.scales_high >> 2 * i); };
        Group group = whole_scaled_group(from_f16(loaded.factor) * (1.0f / 32), scale(2 * g), scale(2 * g + 1));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.codes[i] = codes(move_bits(word(loaded.codes, i % 4), 4 * g + i / 4 * 2, 5),
                                   move_bits(g == 0 ? loaded.third.x : loaded.third.y, i, 7));
        }
        return group;
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        const auto scale = [&](uint32_t i) {
            return multiple(load_1(block + 96 + i % 8) >> i / 8 * 4, load_1(block + 104 + i % 4) >> i / 4 * 2);
        };
        Group group = whole_scaled_group(from_f16(load_2(block + 108)) * (1.0f / 32), scale(2 * g), scale(2 * g + 1));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            group.codes[i] =
                codes(load_4(block + 32 + g / 4 * 32 + 4 * i) >> g % 4 * 2 << 5, load_4(block + 4 * i) >> g << 7);
        }
        return group;
    }

    // A clear third bit subtracts 4. Inverted and put at the top of the byte it is a sign bit, and the
    // byte is 32 times the code.
    static INLINE uint32_t codes(uint32_t low, uint32_t third) {
        // a | (~b & c), spelled out because the compiler sometimes takes two instructions for it.
        uint32_t bytes;
        asm("lop3.b32 %0, %1, %2, 0x80808080, 0xf2;" : "=r"(bytes) : "r"(low & 0x60 * EACH_BYTE), "r"(third));
        return bytes;
    }

    static INLINE int multiple(uint32_t low, uint32_t high) {
        return static_cast<int>((low & 15) | (high & 3) << 4) - 32;
    }
};
static_assert(Q3_K::BLOCK_BYTES == 110);
