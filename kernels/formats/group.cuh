// The form that every integer block format decodes to, and the pieces they decode it with.
//
// A format is a struct with:
//   BLOCK_BYTES, BLOCK_GROUPS   the size of ggml's block, and the groups of 32 values in it
//   plain(block, group)         one group of a block in ggml's layout
//   Unit, UNIT_GROUPS           what one thread loads at a time from a packed row, and the groups in it
//   load(row, unit)             those loads, and nothing that waits for them
//   unpack(loaded, unit, g)     one group of a unit
// and the traits of FormatDefaults that differ.
//
// A packed row is a run of planes, each holding one field of every unit, widest first. So the lanes of a
// warp read adjacent, aligned words. src/backend/cuda/pack.rs writes these layouts.
#pragma once

#include "../common.cuh"

constexpr uint32_t GROUP_LEN = 32;

// 32 values, one code to a byte. Value i is scale[i / 16] * (code - ZERO) + offset[i / 16].
struct Group {
    uint32_t codes[8];
    float scale[2];
    float offset[2];
    // For formats with WHOLE_SCALES: each scale is the factor times an integer.
    float factor;
    int multiple[2];
};

struct FormatDefaults {
    static constexpr uint32_t BLOCK_GROUPS = 1;
    static constexpr uint32_t UNIT_GROUPS = 1;
    static constexpr int ZERO = 0;
    static constexpr bool HAS_OFFSET = false;
    // The two halves of a group have their own scale and offset.
    static constexpr bool HALVES = false;
    static constexpr bool WHOLE_SCALES = false;
    // The upper 16 codes are left in the high nibbles of their bytes, which saves a shift for each word.
    static constexpr bool HIGH_NIBBLES = false;
    // The range of a code, before ZERO is taken from it.
    static constexpr int LOWEST = -128, HIGHEST = 127;
};

struct SuperBlockDefaults : FormatDefaults {
    static constexpr uint32_t BLOCK_GROUPS = 8;
    static constexpr uint32_t UNIT_GROUPS = 2;
};

struct PackedRow {
    uint64_t data;
    uint32_t units;
    uint32_t type;
    // For a thread that walks along a row of its own. Memory then gives the L2 cache whole lines, not scattered
    // sectors.
    bool reads_ahead = false;

    // Element `index` of the plane that follows planes of `before` bytes per unit in all. It is found as an index
    // from the row's start, which all rows share, so that a row costs one pointer.
    template <class T> INLINE const T* find(uint32_t before, uint32_t index) const {
        constexpr uint32_t SIZE = sizeof(T);
        return at<const T>(data) + ((before % SIZE == 0 ? before / SIZE * units : before * units / SIZE) + index);
    }

    template <class T> INLINE T read(uint32_t before, uint32_t index) const { return __ldg(find<T>(before, index)); }

    // For 16 bytes that are read once, and so shouldn't push activations out of the caches.
    INLINE uint4 stream(uint32_t before, uint32_t index) const {
        if (!reads_ahead) return __ldcs(find<uint4>(before, index));
        uint4 words;
        asm("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
            : "l"(find<uint4>(before, index)));
        return words;
    }
};

// ggml's blocks are aligned to two bytes at most.
INLINE uint32_t load_1(uint64_t address) { return *at<const uint8_t>(address); }
INLINE uint32_t load_2(uint64_t address) { return *at<const uint16_t>(address); }
INLINE uint32_t load_4(uint64_t address) { return load_2(address) | load_2(address + 2) << 16; }
INLINE uint4 load_16(uint64_t address) {
    return {load_4(address), load_4(address + 4), load_4(address + 8), load_4(address + 12)};
}

constexpr uint32_t EACH_BYTE = 0x01010101;
constexpr uint32_t LOW_NIBBLES = 0x0f * EACH_BYTE;

// The bits of `ones` where `mask` has a one, and those of `zeros` elsewhere.
INLINE uint32_t choose_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(ones), "r"(zeros));
    return bits;
}

INLINE Group scaled_group(float scale, float offset = 0.0f) { return {{}, {scale, scale}, {offset, offset}}; }

INLINE Group whole_scaled_group(float factor, int first, int second) {
    return {{}, {factor * first, factor * second}, {}, factor, {first, second}};
}

// Byte i of `nibbles` holds codes i and i + 16. For formats with HIGH_NIBBLES.
INLINE Group nibble_group(const uint4& nibbles, float scale, float offset = 0.0f) {
    Group group = scaled_group(scale, offset);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        group.codes[i] = word(nibbles, i) & LOW_NIBBLES;
        group.codes[i + 4] = word(nibbles, i) & ~LOW_NIBBLES;
    }
    return group;
}

// The same nibbles with a fifth bit each: that of code 4w + b is bit w of byte b of `fifth`.
INLINE Group five_bit_group(const uint4& nibbles, uint32_t fifth, float scale, float offset = 0.0f) {
    Group group = scaled_group(scale, offset);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        group.codes[i] =
            (word(nibbles, i % 4) >> i / 4 * 4 & LOW_NIBBLES) | (move_bits(fifth, i, 4) & 0x10 * EACH_BYTE);
    }
    return group;
}

// Reorders bits that come one to a code, in order, as five_bit_group wants them.
INLINE uint32_t bits_by_word(uint32_t bits) {
    uint32_t result = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) result |= ((bits >> 4 * i & 15) * 0x00204081 & EACH_BYTE) << i;
    return result;
}

// Nibbles as in nibble_group, each an index into 16 signed bytes.
INLINE Group table_group(const uint4& nibbles, const uint4& table, float scale) {
    Group group = scaled_group(scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint32_t index = word(nibbles, i) & 0x77777777;
        const uint32_t side = (word(nibbles, i) >> 1 & 0x44444444) | 0x32103210;
        const auto look_up = [&](int shift) {
            return pick_bytes(pick_bytes(table.x, table.y, index >> shift),
                              pick_bytes(table.z, table.w, index >> shift), side >> shift);
        };
        const uint32_t first = look_up(0), second = look_up(16);
        group.codes[i] = pick_bytes(first, second, 0x6420);
        group.codes[i + 4] = pick_bytes(first, second, 0x7531);
    }
    return group;
}

// Undoes a format's ZERO and HIGH_NIBBLES, leaving signed codes.
template <class Format> INLINE Group with_signed_codes(Group group) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (Format::HIGH_NIBBLES && i >= 4) group.codes[i] >>= 4;
        if (Format::ZERO != 0) group.codes[i] = (group.codes[i] + (0x80 - Format::ZERO) * EACH_BYTE) ^ 0x80 * EACH_BYTE;
    }
    return group;
}
