// q5_0. Block: f16 scale, 32 fifth bits, 16 bytes of nibbles. Planes: nibbles, fifth bits by word, scales.
#pragma once

#include "group.cuh"

struct Q5_0 : FormatDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 4 + 16;
    static constexpr int LOWEST = 0, HIGHEST = 31;
    static constexpr int ZERO = 16;

    struct Unit {
        uint4 nibbles;
        uint32_t fifth;
        uint16_t scale;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint32_t>(16, unit), row.read<uint16_t>(20, unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int) {
        return five_bit_group(loaded.nibbles, loaded.fifth, from_f16(loaded.scale));
    }

    static INLINE Group plain(uint64_t block, uint32_t) {
        return five_bit_group(load_16(block + 6), bits_by_word(load_4(block + 2)), from_f16(load_2(block)));
    }
};
static_assert(Q5_0::BLOCK_BYTES == 22);
