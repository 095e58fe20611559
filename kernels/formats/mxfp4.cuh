// mxfp4. Block: a power-of-two scale in one byte, 16 bytes of e2m1 nibbles. Planes: nibbles, scales.
#pragma once

#include "group.cuh"

struct MXFP4 : FormatDefaults {
    static constexpr uint32_t BLOCK_BYTES = 1 + 16;
    static constexpr int LOWEST = -12, HIGHEST = 12;

    struct Unit {
        uint4 nibbles;
        uint8_t exponent;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint8_t>(16, unit)};
    }

    // The table holds twice each e2m1 value, so the scale is 2^(exponent - 128).
    static INLINE Group unpack(const Unit& loaded, uint32_t, int) {
        const uint32_t exponent = loaded.exponent;
        const float scale = __uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
        return table_group(loaded.nibbles, {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}, scale);
    }

    static INLINE Group plain(uint64_t block, uint32_t) {
        const auto four = [&](int i) {
            const uint64_t first = block + 1 + 4 * i;
            return load_1(first) | load_1(first + 1) << 8 | load_1(first + 2) << 16 | load_1(first + 3) << 24;
        };
        return unpack({{four(0), four(1), four(2), four(3)}, static_cast<uint8_t>(load_1(block))}, 0, 0);
    }
};
static_assert(MXFP4::BLOCK_BYTES == 17);
