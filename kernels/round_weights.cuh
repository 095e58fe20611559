// Rounds a row's weights to bytes with one scale for a run of groups, for the fast tile kernels.
#pragma once

#include "formats/all.cuh"
#include "tile_int8.cuh"

// Sixteen codes, as the bytes 128 + (slope * code + base) / 256, rounded down.
//
// One multiply-add takes two codes, in the halves of a word. With a slope of 0x0280 and a base of 0x80, the codes 3
// and 1 become 0x8800'8300, and the bytes are 136 and 131.
template <class Format> INLINE uint4 round_half(const uint32_t* codes, int slope, int base, bool is_high) {
    // Signed codes are made unsigned by adding this.
    constexpr uint32_t SHIFT = Format::LOWEST < 0 ? 128 : 0;
    const uint32_t bases = (0x8000 + base) * 0x10001u - SHIFT * 0x10001u * slope;
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint32_t bytes = (is_high ? codes[i] >> 4 : codes[i]) ^ SHIFT * EACH_BYTE;
        const uint32_t even = bytes & 0x00ff00ff, odd = pick_bytes(bytes, 0, 0x4341);
        words[i] = pick_bytes(even * slope + bases, odd * slope + bases, 0x7351);
    }
    return {words[0], words[1], words[2], words[3]};
}

// The greater of two magnitudes. Compared as integers, a NaN is the greatest and so reaches the result.
struct Greater {
    INLINE float operator()(float a, float b) const {
        return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
    }
};

// The scale of the bytes, over the greatest scale of a format without offsets. Its lowest code becomes -127.
template <class Format> constexpr float BYTE_STEP = (Format::ZERO - Format::LOWEST) / 127.0f;
// Models are trained in mxfp4, so it has no error to hide behind. Its scales are powers of two, and this leaves every
// group exact whose scale is at least an eighth of the greatest.
template <> constexpr float BYTE_STEP<MXFP4> = 1.0f / 8;

// The scale that a run of weights is rounded to, and how round_half takes each 16 of them there.
template <uint32_t GROUPS> struct Fit {
    float scale;
    int slopes[2 * GROUPS], bases[2 * GROUPS];

    // LANES adjacent lanes share the scale, and each has GROUPS groups.
    template <class Format, uint32_t LANES> INLINE void find(const Group* groups) {
        if constexpr (Format::LOWEST == -128 && Format::WHOLE_SCALES) keep_greatest<LANES>(groups);
        else fill_bytes<Format, LANES>(groups);
    }

    // Returns 256 over the scale.
    template <uint32_t LANES> INLINE float set_scale(float wanted, float sign) {
        scale = copysignf(Greater()(reduce_lanes<LANES>(wanted, Greater()), 1e-30f), sign);
        float inverse;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
        return 256 * inverse;
    }

    // The greatest value that the codes could have becomes 127 at most, which leaves room for the error of a slope.
    template <class Format, uint32_t LANES> INLINE void fill_bytes(const Group* groups) {
        float peak = 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; i += Format::HALVES ? 1 : 2) {
            const float factor = groups[i / 2].scale[i % 2], offset = groups[i / 2].offset[i % 2];
            peak = Greater()(peak, fabsf(Format::HAS_OFFSET ? offset : factor));
            if (Format::HAS_OFFSET) peak = Greater()(peak, fabsf(fmaf(factor, Format::HIGHEST, offset)));
        }
        const float inverse = set_scale<LANES>(peak * (Format::HAS_OFFSET ? 1.0f / 127 : BYTE_STEP<Format>), 1.0f);
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; ++i) {
            slopes[i] = __float2int_rn(groups[i / 2].scale[i % 2] * inverse);
            bases[i] = 0x80 - Format::ZERO * slopes[i];
            if (Format::HAS_OFFSET) bases[i] += __float2int_rn(groups[i / 2].offset[i % 2] * inverse);
        }
    }

    // For codes that fill a byte as they are, as q6_k's do. The 16 with the greatest scale stay so, which takes a
    // quarter off q6_k's error. Quantisers mostly make that scale negative. Where it isn't, a slope of -255 in place of
    // -256 keeps the lowest code in range, and changes no other.
    template <uint32_t LANES> INLINE void keep_greatest(const Group* groups) {
        float multiples[2 * GROUPS], peak = 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; ++i) {
            multiples[i] = groups[i / 2].multiple[i % 2];
            peak = i == 0 ? fabsf(multiples[i]) : fmaxf(peak, fabsf(multiples[i]));
        }
        const float factor = groups[0].factor, inverse = factor * set_scale<LANES>(peak * fabsf(factor), -factor);
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; ++i) {
            slopes[i] = max(__float2int_rn(multiples[i] * inverse), -255);
            bases[i] = 0x7f;
        }
    }
};

// One thread's part of a row, which it shares with LANES adjacent lanes. RUN groups get one scale.
template <class Format, uint32_t LANES, uint32_t RUN> struct RowRounder {
    static constexpr uint32_t GROUPS = STEP_GROUPS / LANES, UNITS = GROUPS / Format::UNIT_GROUPS;

    PackedRow row;
    typename Format::Unit loaded[UNITS];

    INLINE RowRounder(const MatmulParams& p, uint64_t data)
        : row{data, p.len / (GROUP_LEN * Format::UNIT_GROUPS), p.type, true} {}

    static INLINE uint32_t unit(uint32_t step, uint32_t i) { return (step * LANES + threadIdx.x % LANES) * UNITS + i; }

    // Past the row's end it repeats the last unit, which then meets zeros.
    INLINE void fetch(uint32_t step) {
        constexpr bool HAS_WHOLE_STEPS = Format::BLOCK_GROUPS % STEP_GROUPS == 0;
#pragma unroll
        for (uint32_t i = 0; i < UNITS; ++i)
            loaded[i] = Format::load(row, HAS_WHOLE_STEPS ? unit(step, i) : min(unit(step, i), row.units - 1));
    }

    // Writes the fetched step's bytes, and calls keep(run, scale). The whole warp must call it.
    template <class Keep> INLINE void round(uint32_t step, uint4* pieces, Keep keep) const {
        constexpr uint32_t AT_ONCE = RUN < GROUPS ? RUN : GROUPS;
#pragma unroll
        for (uint32_t first = 0; first < GROUPS; first += AT_ONCE) {
            Group groups[AT_ONCE];
#pragma unroll
            for (uint32_t g = 0; g < AT_ONCE; ++g) {
                const uint32_t i = (first + g) / Format::UNIT_GROUPS;
                groups[g] = Format::unpack(loaded[i], unit(step, i), g % Format::UNIT_GROUPS);
            }
            Fit<AT_ONCE> fit;
            fit.template find<Format, RUN / AT_ONCE>(groups);
            const uint32_t group = threadIdx.x % LANES * GROUPS + first;
            if (group % RUN == 0) keep(group / RUN, fit.scale);
#pragma unroll
            for (uint32_t i = 0; i < 2 * AT_ONCE; ++i) {
                pieces[2 * group + i] = round_half<Format>(groups[i / 2].codes + i % 2 * 4, fit.slopes[i], fit.bases[i],
                                                           Format::HIGH_NIBBLES && i % 2 == 1);
            }
        }
    }
};
