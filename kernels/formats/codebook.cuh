// What the formats share whose values are points of a codebook, with a sign each.
//
// A packed group has its signs in one word: bit k of nibble j is set if value 8k + j is negative. Formats that store
// seven signs of every eight keep four other bits in the last nibble. A scale s stands for 2s + 1.
#pragma once

#include "group.cuh"

constexpr uint32_t EACH_NIBBLE = 0x11111111;

template <uint32_t COUNT> struct Codebook {
    uint32_t points[COUNT];
};

// Points of eight values, as a nibble for each with the rank of its magnitude. tools/fixtures/codebooks.py describes
// the digits.
template <size_t SIZE> constexpr Codebook<SIZE / 4> points_of_eight(const char (&digits)[SIZE]) {
    Codebook<SIZE / 4> book = {};
    for (uint32_t i = 0; i + 1 < SIZE; ++i) {
        const uint32_t digit = digits[i] - '0';
        book.points[i / 4] |= (digit % 3 | digit / 3 << 4) << i % 4 * 8;
    }
    return book;
}

// Points of four values, as a byte for each with its magnitude, which is one of the bytes of `levels`.
template <size_t SIZE> constexpr Codebook<SIZE / 4> points_of_four(const char (&digits)[SIZE], uint64_t levels) {
    Codebook<SIZE / 4> book = {};
    for (uint32_t i = 0; i + 1 < SIZE; ++i) book.points[i / 4] |= (levels >> 8 * (digits[i] - '0') & 0xff) << i % 4 * 8;
    return book;
}

// Byte k of `low`, below the low byte of `high`.
INLINE uint32_t point_index(uint32_t low, int k, uint32_t high = 0) { return pick_bytes(low, high, 0x5540 + k); }

INLINE int odd_scale(uint32_t scale) { return 2 * (scale & 15) + 1; }

// Fills the last nibble, so that each eight values have an even number of negative ones.
INLINE uint32_t with_eighth_signs(uint32_t signs) {
    signs &= 0x0fffffff;
    uint32_t parity = signs ^ signs << 16;
    parity ^= parity << 8;
    return signs | ((parity ^ parity << 4) & 0xf0000000);
}

// Four runs of `bits` signs that start `stride` bits apart, as a packed group has them.
INLINE uint32_t packed_signs(uint64_t runs, int bits, int stride) {
    uint32_t signs = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        uint32_t spread = runs >> k * stride & ((1 << bits) - 1);
        spread = (spread | spread << 12) & 0x000f000f;
        spread = (spread | spread << 6) & 3 * EACH_BYTE;
        signs |= ((spread | spread << 3) & EACH_NIBBLE) << k;
    }
    return signs;
}

// The same for a word of four runs of seven, which keeps its last nibble.
INLINE uint32_t packed_sevens(uint32_t runs) { return packed_signs(runs, 7, 7) | (runs & 0xf0000000); }

// Gives `group` the points `index(0)` to `index(3)`. A rank with its sign above it selects the code from eight bytes.
template <class Index> INLINE Group with_eights(Group group, const uint32_t* points, uint32_t signs, Index index) {
    constexpr uint32_t POSITIVE = 0x2b1908, NEGATIVE = 0xd5e7f8;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const uint32_t selector = __ldg(points + index(k)) | (move_bits(signs, k, 2) & 4 * EACH_NIBBLE);
        group.codes[2 * k] = pick_bytes(POSITIVE, NEGATIVE, selector);
        group.codes[2 * k + 1] = pick_bytes(POSITIVE, NEGATIVE, selector >> 16);
    }
    return group;
}

// Gives `group` the points `index(0)` to `index(7)`. No magnitude is 0, so negating one carries nothing out of its
// byte, and an ODD one only has its upper bits flipped.
template <bool ODD, class Index>
INLINE Group with_fours(Group group, const uint32_t* points, uint32_t signs, Index index) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const uint32_t point = __ldg(points + index(i)), selector = (signs >> i / 2 & EACH_NIBBLE) >> i % 2 * 16;
        const auto if_negative = [&](uint32_t byte) { return pick_bytes(byte << 8, 0, selector); };
        group.codes[i] = ODD ? point ^ if_negative(0xfe) : (point ^ if_negative(0xff)) + if_negative(1);
    }
    return group;
}
