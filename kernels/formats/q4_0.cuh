// q4_0. Block: f16 scale, 16 bytes of nibbles. Planes: nibbles, scales.
#pragma once

#include "group.cuh"

struct Q4_0 : FormatDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 16;
    static constexpr int LOWEST = 0, HIGHEST = 15;
    static constexpr int ZERO = 8;
    static constexpr bool HIGH_NIBBLES = true;

    struct Unit {
        uint4 nibbles;
        uint16_t scale;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint16_t>(16, unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int) {
        return nibble_group(loaded.nibbles, from_f16(loaded.scale));
    }

    static INLINE Group plain(uint64_t block, uint32_t) {
        return nibble_group(load_16(block + 2), from_f16(load_2(block)));
    }
};
static_assert(Q4_0::BLOCK_BYTES == 18);
