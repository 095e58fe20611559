// iq4_xs. Block: an f16 factor, the high and low bits of eight 6-bit scales, 128 bytes of iq4_nl's nibbles.
// Planes: the nibbles of even groups, those of odd groups, the first 8 bytes of each block.
#pragma once

#include "iq4_nl.cuh"

struct IQ4_XS : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 2 + 4 + 128;
    static constexpr int LOWEST = -127, HIGHEST = 113;

    struct Unit {
        uint4 nibbles[2];
        uint2 header;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {{row.stream(0, unit), row.stream(16, unit)}, row.read<uint2>(32, unit / 4)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t unit, int g) {
        return table_group(loaded.nibbles[g], iq4_table(), scale(loaded.header, unit % 4 * 2 + g));
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        return table_group(load_16(block + 8 + 16 * g), iq4_table(), scale({load_4(block), load_4(block + 4)}, g));
    }

    static INLINE float scale(const uint2& header, uint32_t g) {
        const int code = (header.y >> 4 * g & 15) | (header.x >> (16 + 2 * g) & 3) << 4;
        return from_f16(header.x) * (code - 32);
    }
};
static_assert(IQ4_XS::BLOCK_BYTES == 136);
