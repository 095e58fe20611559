// q4_1. Block: f16 scale, f16 minimum, 16 bytes of nibbles. Planes: nibbles, scales with minima.
#pragma once

#include "group.cuh"

struct Q4_1 : FormatDefaults {
    static constexpr uint32_t BLOCK_BYTES = 4 + 16;
    static constexpr int LOWEST = 0, HIGHEST = 15;
    static constexpr bool HAS_OFFSET = true;
    static constexpr bool HIGH_NIBBLES = true;

    struct Unit {
        uint4 nibbles;
        uint32_t scales;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint32_t>(16, unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int) {
        return nibble_group(loaded.nibbles, from_f16(loaded.scales), from_high_f16(loaded.scales));
    }

    static INLINE Group plain(uint64_t block, uint32_t) { return unpack({load_16(block + 4), load_4(block)}, 0, 0); }
};
static_assert(Q4_1::BLOCK_BYTES == 20);
