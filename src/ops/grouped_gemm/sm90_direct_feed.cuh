/* The direct kernel's warp that loads stages. */
#pragma once

#include "ops/grouped_gemm/sm90_direct.cuh"

/* Where the box of a stage's rows from `row` on lies in an operand's map. A weight gradient's last stage is
 * padded at its start. */
template <int KIND, bool LEFT>
FV_DEVICE fv_stack_place box_at(const direct_tile &tile, int stage, int row) {
    const int first = stage * FV_STAGE_DEPTH;
    if (KIND == WGRAD) return {tile.begin + first, min(tile.depth - first - FV_STAGE_DEPTH, 0), 2 * row};
    if (KIND == DGRAD && LEFT) return {tile.expert, first, 2 * row};
    return {LEFT ? tile.expert : 0, row, 2 * first};
}

/* For one lane. The blocks take the panels of the operand that they share by turns. */
template <int KIND>
FV_DEVICE void fetch_stage(const direct_params &p, const direct_tile &tile, int stage, uint32_t to,
                           uint32_t barrier) {
    const int own = cluster_rank() * FV_TILE_ROWS;
    const uint64_t policy = fv_cache_policy(tile.left_once);
    const auto left = [&](int row) { return box_at<KIND, true>(tile, stage, tile.left_row + row); };
    const auto right = [&](int row) { return box_at<KIND, false>(tile, stage, tile.right_row + row); };
    const uint32_t rights = to + FV_LEFT_ROWS * FV_PANEL_ROW_BYTES;
    fv_mbarrier_arrive_expect(barrier, stage_bytes(tile.width));
    if (tile.shares_left) {
        fv_stack_multicast(CLUSTER, to + own * FV_PANEL_ROW_BYTES, &p.left_map, left(own), barrier, policy);
    } else {
        fv_stack_load(to, &p.left_map, left(0), barrier, policy);
        fv_stack_load(to + FV_PANEL_BYTES, &p.left_map, left(FV_TILE_ROWS), barrier, policy);
    }
#pragma unroll 1
    for (int row = tile.shares_left ? 0 : own; row < tile.width;) {
        const bool whole = KIND == WGRAD || row + FV_TILE_ROWS <= tile.width;
        const fv_tensor_map *map = whole ? &p.right_map : &p.step_map;
        if (tile.shares_left)
            fv_stack_load(rights + row * FV_PANEL_ROW_BYTES, map, right(row), barrier);
        else
            fv_stack_multicast(CLUSTER, rights + row * FV_PANEL_ROW_BYTES, map, right(row), barrier);
        row += !whole ? (int)TOKEN_STEP : tile.shares_left ? (int)FV_TILE_ROWS : CLUSTER * FV_TILE_ROWS;
    }
}

/* The stages that are in use, numbered from `oldest` to before `next`. Their places count bytes through all
 * laps of the ring, and may wrap. */
struct ring_use {
    uint32_t oldest, next;
    uint32_t lap, oldest_place;
    uint32_t place; /* in lane l, of the stage in slot l */
    int offset;     /* in this lap, of the next stage */
};

FV_DEVICE void await_oldest(ring_use *r) {
    await(&shared()->empty[r->oldest % SLOTS], r->oldest / SLOTS & 1);
    r->oldest_place = __shfl_sync(~0u, r->place, (int)(++r->oldest % SLOTS));
}

/* Waits for the stages that lie in the next one's way, and gives its offset. */
template <int KIND>
FV_DEVICE int make_room(ring_use *r, int bytes) {
    if (wraps(KIND, r->offset, bytes)) r->offset = 0, r->lap += ring_bytes(KIND);
    if (fv_lane() == (int)(r->next % SLOTS)) r->place = r->lap + r->offset;
    r->offset += bytes;
    const auto overlaps = [&] { return r->lap + r->offset - r->oldest_place > (uint32_t)ring_bytes(KIND); };
    while (r->oldest != r->next && (overlaps() || r->next - r->oldest == SLOTS - 1)) await_oldest(r);
    return r->offset - bytes;
}

template <int KIND>
FV_DEVICE void fetch_tiles(const direct_params &p) {
    direct_shared *s = shared();
    ring_use ring = {};
#pragma unroll 1
    for (uint32_t number = 0;; number++) {
        const direct_tile tile = await_tile(number);
        if (tile.depth < 0) break;
        const int stages = fv_stage_count(tile.depth), draw = max(stages - DRAW_AHEAD_STAGES, 0);
#pragma unroll 1
        for (int stage = 0; stage < stages; stage++, ring.next++) {
            if (stage == draw && cluster_rank() == 0 && fv_lane() == 0) fv_arrive(&s->wanted);
            __syncwarp();
            const int offset = make_room<KIND>(&ring, stage_bytes(tile.width));
            if (fv_elect())
                fetch_stage<KIND>(p, tile, stage, fv_shared_address(s->buffer) + offset,
                                  fv_shared_address(&s->fetched[ring.next % SLOTS]));
        }
    }
    /* The block may not end while the other can still reach into it. */
    while (ring.oldest != ring.next) await_oldest(&ring);
}
