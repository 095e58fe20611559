// q5_k. Block: header, 32 bytes of fifth bits, 128 bytes of nibbles. Planes: as for q4_k, then fifth bits by word.
#pragma once

#include "k_header.cuh"

struct Q5_K : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 16 + 32 + 128;
    static constexpr int LOWEST = 0, HIGHEST = 31;
    static constexpr bool HAS_OFFSET = true;

    struct Unit {
        uint4 nibbles[2], header;
        uint2 fifth;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {{row.stream(0, unit), row.stream(16, unit)}, row.read<uint4>(32, unit / 4), row.read<uint2>(36, unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t unit, int g) {
        const ScaleAndOffset factors = packed_k_scales(loaded.header, unit, g);
        return five_bit_group(loaded.nibbles[g], g == 0 ? loaded.fifth.x : loaded.fifth.y, factors.scale,
                              factors.offset);
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        uint32_t fifth = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) fifth |= (load_4(block + 16 + 4 * i) >> g & EACH_BYTE) << i;
        const ScaleAndOffset factors = plain_k_scales(block, g);
        return five_bit_group(plain_k_nibbles(block + 48, g), fifth, factors.scale, factors.offset);
    }
};
static_assert(Q5_K::BLOCK_BYTES == 176);
