// q5_1. Block: f16 scale, f16 minimum, 32 fifth bits, 16 bytes of nibbles.
// Planes: nibbles, fifth bits by word, scales with minima.
#pragma once

#include "group.cuh"

struct Q5_1 : FormatDefaults {
    static constexpr uint32_t BLOCK_BYTES = 4 + 4 + 16;
    static constexpr int LOWEST = 0, HIGHEST = 31;
    static constexpr bool HAS_OFFSET = true;

    struct Unit {
        uint4 nibbles;
        uint32_t fifth, scales;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint32_t>(16, unit), row.read<uint32_t>(20, unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int) {
        return five_bit_group(loaded.nibbles, loaded.fifth, from_f16(loaded.scales), from_high_f16(loaded.scales));
    }

    static INLINE Group plain(uint64_t block, uint32_t) {
        return unpack({load_16(block + 8), bits_by_word(load_4(block + 4)), load_4(block)}, 0, 0);
    }
};
static_assert(Q5_1::BLOCK_BYTES == 24);
