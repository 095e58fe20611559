// Attention for blocks of over 16 rows: a prompt, a few tokens of a large group, or a token of each of many sequences.
#include "attention_block.cuh"

constexpr uint32_t LEN_OF_16_ROWS = HAS_ASYNC_COPIES ? ATTENTION_LEN_OF_16_ROWS : ATTENTION_LEN_OF_16_ROWS_ON_75;

#define PREFILL(LEN)                                                                                       \
    KERNEL __launch_bounds__(ATTENTION_THREADS, 1) void attention_prefill_##LEN(const AttentionParams p) { \
        constexpr uint32_t BANDS = LEN <= LEN_OF_16_ROWS ? 2 : 1;                                          \
        attention<Shape<LEN, BANDS, true>, Shape<LEN, BANDS, false>>(p);                                   \
    }

PREFILL(64)
PREFILL(128)
PREFILL(256)
// The queries of so many rows don't fit the shared memory of 7.5.
#if __CUDA_ARCH__ >= 800
PREFILL(512)
#endif
