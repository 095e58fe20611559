// Chooses a token's experts and gives each its share. A warp takes a token.
#pragma once

#include "params/experts.h"
#include "ranks.cuh"
#include "rows.cuh"

INLINE void route_token(const RouteParams& p, const RowIndex& token) {
    const float* logits = at<const float>(row_of(p.top.x, token));
    uint32_t* indices = at<uint32_t>(row_of(p.top.out, token));
    const uint32_t lane = threadIdx.x % WARP;
    if (!p.is_chosen) {
        // Each lane offers the best of its own logits, and looks for another once that is taken.
        unsigned long long offer = ~0ull, best = offer;
#pragma unroll 1
        for (uint32_t slot = 0; slot < p.top.count; ++slot) {
            if (offer == best) offer = greatest_key(p.top, logits, lane, WARP, best);
            best = reduce_lanes(offer, Max());
            if (lane == 0) indices[slot] = ~static_cast<uint32_t>(best);
        }
        __syncwarp();
    }
    const float greatest = logits[indices[0]];
    float total = 0.0f;
#pragma unroll 1
    for (uint32_t i = lane; i < (p.among_all ? p.top.extent.len : p.top.count); i += WARP)
        total += expf(logits[p.among_all ? i : indices[i]] - greatest);
    total = reduce_lanes(total, Sum());
#pragma unroll 1
    for (uint32_t slot = lane; slot < p.top.count; slot += WARP)
        at<float>(row_of(p.shares, token))[slot] = expf(logits[indices[slot]] - greatest) / total;
}
