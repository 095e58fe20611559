// iq3_s. Block: an f16 factor, the low bytes of 64 indices, their ninth bits, 32 bytes of signs, eight 4-bit scales.
// Planes: low bytes, signs, ninth bits, factors, scales.
#pragma once

#include "codebook.cuh"

static __device__ const auto IQ3_S_CODEBOOK = points_of_four(
#include "codebooks/iq3_s.inc"
    , 0x0f0d0b0907050301);

struct IQ3_S : SuperBlockDefaults {
    static constexpr uint32_t BLOCK_BYTES = 2 + 64 + 8 + 32 + 4;
    static constexpr int LOWEST = -15, HIGHEST = 15;

    struct Unit {
        uint4 low;
        uint2 signs;
        uint16_t ninth, factor;
        uint8_t scales;
    };

    static INLINE Unit load(const PackedRow& row, uint32_t unit) {
        return {row.stream(0, unit), row.read<uint2>(16, unit), row.read<uint16_t>(24, unit),
                row.read<uint16_t>(26, unit / 4), row.read<uint8_t>(26, row.units / 2 + unit)};
    }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int g) {
        return decode({word(loaded.low, 2 * g), word(loaded.low, 2 * g + 1)}, loaded.ninth >> 8 * g,
                      g == 0 ? loaded.signs.x : loaded.signs.y, loaded.scales >> 4 * g, loaded.factor);
    }

    static INLINE Group plain(uint64_t block, uint32_t g) {
        return decode({load_4(block + 2 + 8 * g), load_4(block + 6 + 8 * g)}, load_1(block + 66 + g),
                      packed_signs(load_4(block + 74 + 4 * g), 8, 8), load_1(block + 106 + g / 2) >> g % 2 * 4,
                      load_2(block));
    }

    static INLINE Group decode(const uint2& low, uint32_t ninth, uint32_t signs, uint32_t scale, uint32_t factor) {
        return with_fours<true>(scaled_group(from_f16(factor) * odd_scale(scale)), IQ3_S_CODEBOOK.points, signs,
                                [&](int i) { return point_index(i < 4 ? low.x : low.y, i % 4, ninth >> i & 1); });
    }
};
static_assert(IQ3_S::BLOCK_BYTES == 110);
