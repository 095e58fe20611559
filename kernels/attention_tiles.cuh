// Brings tiles of an f16, q8_0 or q4_0 cache into shared memory as f16, while the tile before is in use.
//
// From 8.0 the keys and the values each have a buffer that cp.async fills. An f16 tile is used where it lands, and
// a quantised one is widened into a third buffer. On 7.5 the next tile waits in registers, and one buffer serves both.
#pragma once

#include "attention.cuh"
#include "formats/all.cuh"
#include "mma.cuh"

constexpr bool HAS_ASYNC_COPIES = __CUDA_ARCH__ >= 800;

template <class T> INLINE T* in_shared(uint32_t offset) {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<T*>(reinterpret_cast<char*>(dynamic_shared) + offset);
}

// The bytes from one row of LEN f16 values to the next. The padding keeps eight rows on different banks.
template <uint32_t LEN> constexpr uint32_t PITCH = 2 * LEN + 16;

template <uint32_t BYTES> struct alignas(BYTES) Piece {
    uint32_t words[BYTES / 4];
};

// Starts copying a piece to shared memory, or zeros if its `offset` isn't below `end`.
template <uint32_t BYTES> INLINE void copy_or_clear(Piece<BYTES>* to, uint64_t from, int offset, int end) {
#define COPY(level)                                                              \
    asm volatile("{.reg .pred p; setp.ge.s32 p, %3, %4; cp.async." level         \
                 ".shared.global [%0], [%1], %2, p;}" ::"r"(shared_address(to)), \
                 "l"(from), "n"(BYTES), "r"(offset), "r"(end)                    \
                 : "memory")
    if constexpr (BYTES == 16) COPY("cg");
    else COPY("ca");
#undef COPY
}

template <uint32_t BYTES> INLINE Piece<BYTES> load_piece(uint64_t from) {
    if constexpr (BYTES == 16) {
        const uint4 four = __ldg(at<const uint4>(from));
        return {four.x, four.y, four.z, four.w};
    } else if constexpr (BYTES == 8) {
        const uint2 two = __ldg(at<const uint2>(from));
        return {two.x, two.y};
    } else {
        return {__ldg(at<const uint32_t>(from))};
    }
}

// Two codes times their scales, as f16. The bits of `bytes` that FIELD selects, flipped by FLIP, become the end of
// an f16 whose last unit is 1. For example, the q4_0 code 3 becomes 1024 + 3, and less ZERO, 1032, that is -5.
template <uint32_t FIELD, uint32_t FLIP, uint32_t ZERO> INLINE uint32_t widen_pair(uint32_t bytes, uint32_t scales) {
    constexpr uint32_t BOTH = 0x10001;
    uint32_t pair;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(pair) : "r"(bytes), "n"(FIELD * BOTH), "n"(FLIP * BOTH));
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(ZERO * BOTH));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scales));
    return pair;
}

// The scales, or NaN if the largest code, the f16 LARGEST, would make them infinite. An infinite key could pass for a hidden one.
template <uint32_t LARGEST> INLINE uint32_t checked_scales(uint32_t scales) {
    uint32_t checked;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(checked) : "r"(scales), "r"(LARGEST * 0x10001));
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(checked) : "r"(0), "r"(scales));
    return checked;
}

// How the rows of a tile of one type are copied: LANES adjacent threads take each, a piece at a time in turn.
template <uint32_t TYPE, uint32_t LEN, uint32_t KEYS> struct Rowwise {
    static constexpr bool IS_F16 = TYPE == TYPE_F16;
    static constexpr uint32_t BLOCK = IS_F16 ? 64 : TYPE == TYPE_Q8_0 ? +BYTES_Q8_0 : +BYTES_Q4_0;
    static constexpr uint32_t BYTES = LEN / 32 * BLOCK, STRIDE = IS_F16 ? PITCH<LEN> : BYTES;
    // The widest piece that the heads of a cache are aligned to: a q8_0 head of 128 has 136 bytes, or 17 times 8.
    static constexpr uint32_t WIDTH = BYTES % 16 == 0 ? 16 : BYTES % 8 == 0 ? 8 : 4;
    static constexpr uint32_t LANES = ATTENTION_THREADS / KEYS, STEPS = (BYTES / WIDTH + LANES - 1) / LANES;
    static constexpr uint32_t WARP_KEYS = WARP / LANES;

    const uint32_t thread = fresh_thread();

    // With four lanes to a key, the two keys that are stored at once lie four apart, and so on different banks.
    INLINE uint32_t my_key() const {
        const uint32_t n = thread / LANES;
        return LANES == 4 ? (n & ~7) + n % 2 * 4 + n % 8 / 2 : n;
    }

    static INLINE uint32_t bytes_of(const Tensor& cache) {
        return IS_F16 ? 2 * cache.shape[0] : cache.shape[0] / 32 * BLOCK;
    }

    // Calls `take` with the number of each of this thread's pieces, and its offset from the thread's first.
    template <class Take> INLINE void each_piece(Take take) const {
#pragma unroll
        for (uint32_t i = 0; i < STEPS; ++i) {
            if ((i + 1) * LANES * WIDTH <= BYTES || i * LANES * WIDTH + my_offset() < BYTES) take(i, i * LANES * WIDTH);
        }
    }

    INLINE uint32_t my_offset() const { return thread % LANES * WIDTH; }

    INLINE Piece<WIDTH>* place(uint32_t buffer, uint32_t offset) const {
        return in_shared<Piece<WIDTH>>(buffer + my_key() * STRIDE + my_offset() + offset);
    }

    // For rows that aren't aligned to pieces, such as heads of 96.
    INLINE void copy_slowly(uint32_t buffer, uint64_t row, uint32_t bytes) const {
#pragma unroll 4
        for (uint32_t base = 0; base < BYTES; base += 2 * LANES) {
            const uint32_t i = base + thread % LANES * 2;
            if (i < BYTES) *in_shared<uint16_t>(buffer + my_key() * STRIDE + i) = i < bytes ? load_2(row + i) : 0;
        }
    }

    // A warp widens the rows that it copied, a block to a thread.
    INLINE void widen(uint32_t buffer, uint32_t tile) const {
        const uint32_t key = thread / WARP * WARP_KEYS + thread % WARP_KEYS;
        const uint32_t first = thread % WARP / WARP_KEYS;
        // A block is read as whole words, so every other one has two bytes of its neighbour in front.
        const uint32_t shift = first % 2 * 0x2222;
#pragma unroll 1
        for (uint32_t base = 0; base < LEN / 32; base += LANES) {
            const uint32_t block = base + first;
            if (LANES > LEN / 32 && block >= LEN / 32) continue;
            const uint32_t* words = in_shared<uint32_t>(buffer + key * STRIDE + (block * BLOCK & ~3));
            uint4* out = in_shared<uint4>(tile + key * PITCH<LEN> + block * 64);
            uint32_t raw[(BLOCK + 2) / 4], pairs[16];
#pragma unroll
            for (uint32_t i = 0; i < (BLOCK + 2) / 4; ++i) raw[i] = words[i];
            constexpr uint32_t LARGEST = TYPE == TYPE_Q8_0 ? 0x57f0 : 0x4800; // 127 and 8
            const uint32_t scales = checked_scales<LARGEST>(pick_bytes(raw[0], 0, 0x1010 + shift));
#pragma unroll
            for (uint32_t i = 0; i < (BLOCK - 2) / 2; ++i) {
                const uint32_t bytes = pick_bytes(raw[i / 2], raw[i / 2 + 1], (i % 2 ? 0x5544 : 0x3322) + shift);
                if constexpr (TYPE == TYPE_Q8_0) {
                    pairs[i] = widen_pair<0xff, 0x6480, 0x6480>(bytes, scales);
                } else {
                    // Byte i holds values i and i + 16.
                    pairs[i] = widen_pair<0x0f, 0x6400, 0x6408>(bytes, scales);
                    pairs[i + 8] = widen_pair<0xf0, 0x5400, 0x5480>(bytes, scales);
                }
            }
#pragma unroll
            for (uint32_t i = 0; i < 4; ++i)
                out[i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
        }
    }
};

// The tiles of one KV head. They alternate between keys and values: `start` the first of each, and then for each
// tile `receive` it, use it, and `release` it.
//
// A thread names a tile by the cache's row that holds its key there. With NO_ROW, zeros stand in and nothing is read,
// as unseen keys may hold anything. Heads shorter than LEN are padded with zeros.
template <uint32_t LEN, uint32_t KEYS> struct Tiles {
    using Plain = Rowwise<TYPE_F16, LEN, KEYS>;
    enum Side { K, V };
    static constexpr uint32_t TILE = KEYS * PITCH<LEN>, RAW = KEYS * Rowwise<TYPE_Q8_0, LEN, KEYS>::BYTES;
    static constexpr uint32_t SHARED_BYTES = (HAS_ASYNC_COPIES ? 2 : 1) * TILE + RAW;

    const AttentionParams& p;
    uint64_t heads[2];
    uint32_t held[Plain::STEPS * 4];

    INLINE Tiles(const AttentionParams& p, uint32_t kv_head, uint32_t batch)
        : p(p), heads{row_of(p.k.rows, 0, kv_head, batch), row_of(p.v.rows, 0, kv_head, batch)} {}

    INLINE const Tensor& cache(Side side) const { return side == K ? p.k : p.v; }
    INLINE bool is_f16(Side side) const { return cache(side).type == TYPE_F16; }

    // Where a tile's bytes arrive. Those of the first keys lie within the first TILE bytes.
    INLINE uint32_t landing(Side side) const {
        if (!HAS_ASYNC_COPIES) return is_f16(side) ? 0 : TILE;
        return side == K ? 0 : is_f16(K) ? TILE : RAW;
    }

    // Where a tile is used.
    INLINE uint32_t tile(Side side) const { return !HAS_ASYNC_COPIES ? 0 : is_f16(side) ? landing(side) : TILE + RAW; }

    template <class Act> INLINE void if_quantised(Side side, Act act) const {
        if (cache(side).type == TYPE_Q8_0) act(Rowwise<TYPE_Q8_0, LEN, KEYS>());
        else if (!is_f16(side)) act(Rowwise<TYPE_Q4_0, LEN, KEYS>());
    }

    template <class Rows> INLINE bool is_aligned(Rows, Side side) const {
        return Rows::IS_F16 ||
               (heads[side] | cache(side).rows.stride[0] | Rows::bytes_of(cache(side))) % Rows::WIDTH == 0;
    }

    INLINE uint64_t address(Side side, uint32_t row) const { return heads[side] + row * cache(side).rows.stride[0]; }

    template <class Rows> INLINE void request(Rows rows, Side side, uint32_t row) {
        if (!is_aligned(rows, side)) return;
        const uint64_t from = address(side, row) + rows.my_offset();
        const int left = row == NO_ROW ? 0 : Rows::bytes_of(cache(side)) - rows.my_offset();
        rows.each_piece([&](uint32_t i, int offset) {
            if constexpr (HAS_ASYNC_COPIES) {
                copy_or_clear(rows.place(landing(side), offset), from + offset, offset, left);
            } else {
                const auto piece = offset < left ? load_piece<Rows::WIDTH>(from + offset) : Piece<Rows::WIDTH>{};
#pragma unroll
                for (uint32_t j = 0; j < Rows::WIDTH / 4; ++j) held[i * Rows::WIDTH / 4 + j] = piece.words[j];
            }
        });
    }

    INLINE void request(Side side, uint32_t row) {
        if (is_f16(side)) request(Plain(), side, row);
        if_quantised(side, [&](auto rows) { request(rows, side, row); });
    }

    // Puts in the landing whatever cp.async hasn't.
    template <class Rows> INLINE void land(Rows rows, Side side, uint32_t row) {
        if (!is_aligned(rows, side)) {
            rows.copy_slowly(landing(side), address(side, row), row == NO_ROW ? 0 : Rows::bytes_of(cache(side)));
        } else if (!HAS_ASYNC_COPIES) {
            rows.each_piece([&](uint32_t i, int offset) {
                Piece<Rows::WIDTH> piece;
#pragma unroll
                for (uint32_t j = 0; j < Rows::WIDTH / 4; ++j) piece.words[j] = held[i * Rows::WIDTH / 4 + j];
                *rows.place(landing(side), offset) = piece;
            });
        }
    }

    INLINE void start(Side side, uint32_t row) {
        if (HAS_ASYNC_COPIES || side == K) request(side, row);
        end_copies();
    }

    // Makes the tile of `row` ready for the whole block. If `has_next`, the next tile is that of `next`.
    INLINE void receive(Side side, uint32_t row, bool has_next, uint32_t next) {
        if constexpr (HAS_ASYNC_COPIES) {
            wait_for_copies<1>();
            if_quantised(side, [&](auto rows) {
                land(rows, side, row);
                // The tile before may still be in use.
                __syncthreads();
                rows.widen(landing(side), tile(side));
            });
            __syncthreads();
            if (has_next) if_quantised(side, [&](auto rows) { request(rows, side, next); });
        } else {
            __syncthreads();
            if (is_f16(side)) land(Plain(), side, row);
            if_quantised(side, [&](auto rows) { land(rows, side, row); });
            if (side == K) request(V, row);
            else if (has_next) request(K, next);
            __syncwarp();
            if_quantised(side, [&](auto rows) { rows.widen(landing(side), tile(side)); });
            __syncthreads();
        }
    }

    INLINE void release(Side side, bool has_next, uint32_t next) {
        if (HAS_ASYNC_COPIES && has_next && is_f16(side)) {
            __syncthreads();
            request(Plain(), side, next);
        }
        end_copies();
    }
};
