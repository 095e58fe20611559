// What the exact and the fast int8 tile kernels share.
#pragma once

#include "formats/group.cuh"
#include "quantize.cuh"
#include "tile.cuh"

constexpr uint32_t STEP_GROUPS = STEP_LEN / GROUP_LEN;
// The 16-byte pieces of a row or a column. One of padding keeps eight rows on different banks.
constexpr uint32_t ROW_PIECES = 2 * STEP_GROUPS + 1;

// For finish_tile: their products have all their scales already.
struct Unscaled {
    INLINE float operator()(uint32_t) const { return 1.0f; }
};
