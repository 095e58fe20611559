// iq4_nl. Laid out as q4_0, with each nibble an index into a table.
#pragma once

#include "q4_0.cuh"

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
INLINE uint4 iq4_table() { return {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}; }

struct IQ4_NL : FormatDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 16;
    static constexpr int LOWEST = -127, HIGHEST = 113;

    using Unit = Q4_0::Unit;

    static INLINE Unit load(const PackedRow& row, uint32_t unit) { return Q4_0::load(row, unit); }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int) {
        return table_group(loaded.nibbles, iq4_table(), from_f16(loaded.scale));
    }

    static INLINE Group plain(uint64_t block, uint32_t) {
        return table_group(load_16(block + 2), iq4_table(), from_f16(load_2(block)));
    }
};
static_assert(IQ4_NL::BLOCK_BYTES == 18);
