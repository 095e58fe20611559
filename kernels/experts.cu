// The small kernels of a mixture of experts: the route, and what comes before and after the tile kernels.
#include "experts.cuh"
#include "route.cuh"

KERNEL __launch_bounds__(ROUTE_THREADS) void route(const RouteParams p) {
    const Extent& extent = p.top.extent;
    if (my_row() < extent.rows) route_token(p, row_index(my_row(), extent.n1, extent.n2));
}

KERNEL void mix_slots(const MixParams p) {
    if (my_row() >= p.extent.rows) return;
    EACH_VALUE(i, p.extent.len) mix_value(p, i, my_row());
}

// A number for each group and warp, and then each group's size. A group is the pairs of one expert, and the last one
// has those of all the experts that the card lacks.
extern __shared__ uint32_t places[];

// Calls visit(pair, place) for each of this warp's run of pairs in order, where a pair's place is `next` of its group,
// which then goes up by one.
template <class Visit> INLINE void deal_places(const GroupParams& p, uint32_t* next, Visit visit) {
    const uint32_t lane = threadIdx.x % WARP, run = (p.pairs + blockDim.x - 1) / blockDim.x * WARP;
    const uint32_t start = threadIdx.x / WARP * run, end = min(start + run, p.pairs);
#pragma unroll 1
    for (uint32_t first = start; first < end; first += WARP) {
        const bool is_pair = first + lane < end;
        const Pair pair = pair_numbered(p.choices, first + lane);
        const uint32_t group = is_pair ? min(expert_of(p.choices, pair), p.choices.held) : NO_ROW;
        const uint32_t peers = __match_any_sync(ALL_LANES, group);
        const uint32_t place = is_pair ? next[group] + __popc(peers & ((1u << lane) - 1)) : 0;
        __syncwarp();
        if (is_pair && peers >> lane == 1) next[group] = place + 1;
        __syncwarp();
        if (is_pair) visit(pair, place);
    }
}

// A counting sort in one block. It is stable, so the same choices always give the same tiles.
KERNEL __launch_bounds__(1024) void group_pairs(const GroupParams p) {
    const uint32_t groups = p.choices.held + 1, warps = blockDim.x / WARP;
    uint32_t *own = places + threadIdx.x / WARP * groups, *sizes = places + warps * groups;
    ExpertTile* tiles = at<ExpertTile>(p.tiles);
    for (uint32_t i = threadIdx.x; i < warps * groups; i += blockDim.x) places[i] = 0;
    for (uint32_t i = threadIdx.x; i < p.tile_count; i += blockDim.x) tiles[i] = {NO_ROW, 0, 0};
    __syncthreads();
    deal_places(p, own, [](const Pair&, uint32_t) {});
    __syncthreads();

    for (uint32_t group = threadIdx.x; group < groups; group += blockDim.x) {
        uint32_t size = 0;
        for (uint32_t warp = 0; warp < warps; ++warp) size += places[warp * groups + group];
        sizes[group] = size;
    }
    __syncthreads();
    for (uint32_t group = threadIdx.x; group < groups; group += blockDim.x) {
        uint32_t place = 0, tile = 0;
        for (uint32_t earlier = 0; earlier < group; ++earlier) {
            place += sizes[earlier];
            tile += (sizes[earlier] + (1 << p.width_log2) - 1) >> p.width_log2;
        }
        const uint32_t expert = group < p.choices.held ? group : NO_ROW;
        for (uint32_t done = 0; done < sizes[group]; done += 1 << p.width_log2)
            tiles[tile++] = {expert, place + done, min(1 << p.width_log2, sizes[group] - done)};
        for (uint32_t warp = 0; warp < warps; ++warp) {
            const uint32_t count = places[warp * groups + group];
            places[warp * groups + group] = place;
            place += count;
        }
    }
    __syncthreads();

    deal_places(p, own, [&](const Pair& pair, uint32_t place) {
        const uint32_t vector = pair.token * p.vectors + min(pair.slot, p.vectors - 1);
        at<Column>(p.columns)[place] = {vector, pair.slot, pair.token, share_of(p.choices, pair)};
    });
}
