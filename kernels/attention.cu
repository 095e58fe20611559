// Attention for blocks of up to 16 rows, as in decoding. Its speed is that of the memory, so short heads keep to the
// registers that let a multiprocessor run two blocks.
#include "attention_block.cuh"

#define DECODE(LEN)                                                                                                 \
    KERNEL __launch_bounds__(ATTENTION_THREADS,                                                                     \
                             HAS_ASYNC_COPIES&& LEN <= 128 ? 2 : 1) void attention_##LEN(const AttentionParams p) { \
        static_assert(Shape<LEN, 1, true>::ROWS == ATTENTION_DECODE_ROWS);                                          \
        attention<Shape<LEN, 1, true>>(p);                                                                          \
    }

DECODE(64)
DECODE(128)
DECODE(256)
DECODE(512)
