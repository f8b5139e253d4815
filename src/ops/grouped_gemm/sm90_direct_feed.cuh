/* The direct kernel's warps that load stages. Beside the tensor cores a warp issues an instruction in five
 * clocks or more, so one alone could not keep up with a narrow tile. */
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

/* For one lane. The blocks take the panels of a SHARED operand by turns. */
template <int KIND, bool LEFT, bool SHARED>
FV_DEVICE void fetch_stage(const direct_params &p, const direct_tile &tile, int stage, uint32_t start,
                           uint32_t barrier) {
    const uint64_t policy = fv_cache_policy(LEFT && tile.left_once);
    fv_mbarrier_arrive_expect(barrier, (LEFT ? (int)FV_LEFT_ROWS : tile.width) * FV_PANEL_ROW_BYTES);
#pragma unroll
    for (int panel = 0; panel < (LEFT ? 2 : 4); panel += SHARED ? (int)CLUSTER : 1) {
        const int row = (panel + (SHARED ? cluster_rank() : 0)) * FV_TILE_ROWS;
        const int rows = min(tile.width - row, (int)FV_TILE_ROWS);
        if (!LEFT && rows <= 0) break;
        const fv_tensor_map *map =
            LEFT ? &p.left_map
                 : &p.right_maps[KIND == WGRAD ? 0 : (uint32_t)(FV_TILE_ROWS - rows) / TOKEN_STEP];
        const uint32_t to = start + (LEFT ? row : FV_LEFT_ROWS + row) * FV_PANEL_ROW_BYTES;
        const fv_stack_place at =
            box_at<KIND, LEFT>(tile, stage, (LEFT ? tile.left_row : tile.right_row) + row);
        if (SHARED)
            fv_stack_multicast(CLUSTER, to, map, at, barrier, policy);
        else
            fv_stack_load(to, map, at, barrier, policy);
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

template <int KIND, bool LEFT, bool SHARED>
FV_DEVICE void fetch_tile(const direct_params &p, const direct_tile &tile, ring_use *ring) {
    direct_shared *s = shared();
    const int stages = fv_stage_count(tile.depth), draw = max(stages - DRAW_AHEAD_STAGES, 0);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, ring->next++) {
        if (LEFT && stage == draw && cluster_rank() == 0 && fv_lane() == 0) fv_arrive(&s->wanted);
        __syncwarp();
        const int offset = make_room<KIND>(ring, stage_bytes(tile.width));
        if (fv_elect())
            fetch_stage<KIND, LEFT, SHARED>(p, tile, stage, fv_shared_address(s->buffer) + offset,
                                            fv_shared_address(&s->fetched[ring->next % SLOTS]));
    }
}

template <int KIND, bool LEFT>
FV_DEVICE void fetch_tiles(const direct_params &p) {
    ring_use ring = {};
#pragma unroll 1
    for (uint32_t number = 0;; number++) {
        const direct_tile tile = await_tile(number);
        if (tile.depth < 0) break;
        if (tile.shares_left == LEFT)
            fetch_tile<KIND, LEFT, true>(p, tile, &ring);
        else
            fetch_tile<KIND, LEFT, false>(p, tile, &ring);
    }
    /* The block may not end while the other can still reach into it. */
#pragma unroll 1
    while (LEFT && ring.oldest != ring.next) await_oldest(&ring);
}
