// The list of integer block formats, and decoding by a type that is only known at run time.
#pragma once

#include "iq2_s.cuh"
#include "iq2_xs.cuh"
#include "iq2_xxs.cuh"
#include "iq3_s.cuh"
#include "iq3_xxs.cuh"
#include "iq4_nl.cuh"
#include "iq4_xs.cuh"
#include "mxfp4.cuh"
#include "q2_k.cuh"
#include "q3_k.cuh"
#include "q4_0.cuh"
#include "q4_1.cuh"
#include "q4_k.cuh"
#include "q5_0.cuh"
#include "q5_1.cuh"
#include "q5_k.cuh"
#include "q6_k.cuh"
#include "q8_0.cuh"

// In the order of the table in src/dtype/types.rs. A test checks that, and the size that each header asserts.
#define FORMATS(X, X8)  \
    X(Q4_0, q4_0)       \
    X(Q4_1, q4_1)       \
    X(Q5_0, q5_0)       \
    X(Q5_1, q5_1)       \
    X8(Q8_0, q8_0)      \
    X(Q2_K, q2_k)       \
    X(Q3_K, q3_k)       \
    X(Q4_K, q4_k)       \
    X(Q5_K, q5_k)       \
    X(Q6_K, q6_k)       \
    X(IQ4_NL, iq4_nl)   \
    X(IQ4_XS, iq4_xs)   \
    X(MXFP4, mxfp4)     \
    X(IQ2_XXS, iq2_xxs) \
    X(IQ2_XS, iq2_xs)   \
    X(IQ2_S, iq2_s)     \
    X(IQ3_XXS, iq3_xxs) \
    X(IQ3_S, iq3_s)
#define EACH_FORMAT(X) FORMATS(X, X)
// Those of 6 bits or fewer.
#define SKIP_FORMAT(F, name)
#define EACH_SMALL_FORMAT(X) FORMATS(X, SKIP_FORMAT)

// TYPE_Q4_0, BYTES_Q4_0 and so on.
#define NUMBER(F, name) TYPE_##F,
#define SIZE(F, name) BYTES_##F = F::BLOCK_BYTES,
enum FormatType { BEFORE_FORMATS = TYPE_FIRST_BLOCK - 1, EACH_FORMAT(NUMBER) };
enum FormatBytes { EACH_FORMAT(SIZE) };
#undef NUMBER
#undef SIZE

// Group `g` of a row in ggml's layout, with signed codes.
INLINE Group plain_group(uint32_t type, uint64_t row, uint32_t g) {
#define CASE(F, name)     \
    if (type == TYPE_##F) \
        return with_signed_codes<F>(F::plain(row + g / F::BLOCK_GROUPS * F::BLOCK_BYTES, g % F::BLOCK_GROUPS));
    EACH_FORMAT(CASE)
#undef CASE
    return {};
}

template <class Format> INLINE Group packed_group(uint64_t row, uint32_t len, uint32_t g) {
    const uint32_t unit = g / Format::UNIT_GROUPS;
    const auto loaded = Format::load({row, len / (GROUP_LEN * Format::UNIT_GROUPS)}, unit);
    const bool second = g % Format::UNIT_GROUPS == 1;
    return with_signed_codes<Format>(second ? Format::unpack(loaded, unit, Format::UNIT_GROUPS - 1)
                                            : Format::unpack(loaded, unit, 0));
}

// Group `g` of a packed row of `len` values, with signed codes.
INLINE Group packed_group(uint32_t type, uint64_t row, uint32_t len, uint32_t g) {
#define CASE(F, name) \
    if (type == TYPE_##F) return packed_group<F>(row, len, g);
    EACH_FORMAT(CASE)
#undef CASE
    return {};
}

// Any of the formats in ggml's layout, posing as one packed format.
struct Unpacked : FormatDefaults {
    static constexpr bool HAS_OFFSET = true;
    static constexpr bool HALVES = true;

    using Unit = Group;

    static INLINE Unit load(const PackedRow& row, uint32_t unit) { return plain_group(row.type, row.data, unit); }

    static INLINE Group unpack(const Unit& loaded, uint32_t, int) { return loaded; }
};
