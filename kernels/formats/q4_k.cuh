// q4_k. Block: header, 128 bytes of nibbles. Planes: the nibbles of even groups, those of odd groups, headers.
#pragma once

#include "k_header.cuh"

struct Q4_K : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 16 + 128;
    static constexpr int LOWEST = 0, HIGHEST = 15;
    static constexpr bool HAS_OFFSET = true;
    static constexpr bool HIGH_NIBBLES = true;

    struct Unit {
        uint4 nibbles[2], header;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {{row.stream(0, unit), row.stream(16, unit)}, row.read<uint4>(32, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t unit, int g) {
        const ScaleAndOffset factors = packed_k_scales(loaded.header, unit, g);
        return nibble_group(loaded.nibbles[g], factors.scale, factors.offset);
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        const ScaleAndOffset factors = plain_k_scales(block, g);
        return nibble_group(plain_k_nibbles(block + 16, g), factors.scale, factors.offset);
    }
};
static_assert(Q4_K::BLOCK_BYTES == 144);
