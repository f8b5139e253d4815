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
    const uint64_t policy = fv_cache_policy(LEFT && tile.left_once && (!p.paired_stages || stage % 2));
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

/* Places count bytes through all laps of the ring, and may wrap. */
struct ring_use {
    uint32_t next;  /* stage, of all tiles */
    uint32_t lap;   /* the place where it starts */
    int offset;     /* in this lap, of the next stage */
    uint32_t place; /* in lane l, of stage next - 1 - l */
};

/* Stages are freed in order. Those before the first count as freed. */
FV_DEVICE void await_free(uint32_t stage) { await(&shared()->empty[stage % SLOTS], stage / SLOTS & 1); }

/* Moves `offset` to the next stage's end, and gives the last stage that is in its way. */
template <int KIND>
FV_DEVICE uint32_t take_place(ring_use *r, int bytes) {
    if (wraps(KIND, r->offset, bytes)) r->offset = 0, r->lap += ring_bytes(KIND);
    const uint32_t start = r->lap + r->offset;
    const uint32_t in_way = __ballot_sync(~0u, start + bytes - r->place > (uint32_t)ring_bytes(KIND));
    const uint32_t earlier = __shfl_up_sync(~0u, r->place, 1);
    r->place = fv_lane() ? earlier : start, r->offset += bytes;
    return r->next - (uint32_t)__ffs((int)(in_way | 1u << (SLOTS - 2)));
}

/* A stage's copies are ready to go before its place is free, since the ring is short. */
template <int KIND, bool LEFT, bool SHARED>
FV_DEVICE void fetch_tile(const direct_params &p, const direct_tile &tile, ring_use *ring) {
    direct_shared *s = shared();
    const int stages = fv_stage_count(tile.depth), draw = max(stages - DRAW_AHEAD_STAGES, 0);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, ring->next++) {
        if (LEFT && stage == draw && cluster_rank() == 0 && fv_lane() == 0) fv_arrive(&s->wanted);
        const int bytes = stage_bytes(tile.width);
        const uint32_t in_way = take_place<KIND>(ring, bytes),
                       barrier = fv_shared_address(&s->fetched[ring->next % SLOTS]);
        if (fv_lane() == 0)
            fv_mbarrier_arrive_expect(barrier, (LEFT ? (int)FV_LEFT_ROWS : tile.width) * FV_PANEL_ROW_BYTES);
        __syncwarp();
        await_free(in_way);
        if (fv_elect())
            fetch_stage<KIND, LEFT, SHARED>(p, tile, stage,
                                            fv_shared_address(s->buffer) + ring->offset - bytes, barrier);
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
    await_free(ring.next - 1);
}
