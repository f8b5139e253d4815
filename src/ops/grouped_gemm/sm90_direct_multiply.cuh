/* The direct kernel's warpgroups that multiply. */
#pragma once

#include "gpu/ptx/wgmma.cuh"
#include "ops/grouped_gemm/sm90_direct_store.cuh"

/* Starts a stage's steps from `first` on. The rest of a weight gradient's last stage is padding. */
template <int KIND, int WIDTH>
FV_DEVICE void multiply_stage(float (&d)[128], uint64_t left, uint64_t right, int first, bool add) {
    const auto multiply = [&](int step) {
        fv_wgmma<FV_BFLOAT16, WIDTH, KIND != FORWARD, KIND == WGRAD>(
            d, fv_descriptor_advance(left, step * step_bytes(KIND != FORWARD)),
            fv_descriptor_advance(right, step * step_bytes(KIND == WGRAD)), add || step > first);
    };
    if (first) {
#pragma unroll 1
        for (int step = first; step < 4; step++) fv_wgmma_fence(), multiply(step), fv_wgmma_commit();
        return;
    }
    fv_wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++) multiply(step);
    fv_wgmma_commit();
}

struct worker {
    int warp;
    uint32_t stage; /* of all its tiles */
    int offset;     /* in the ring */
    held_result held;
};

/* A group waits for each stage's products, so that the stage is free as soon as can be. The other group keeps
 * the tensor cores busy meanwhile. */
template <int KIND, int WIDTH = FV_RIGHT_ROWS>
FV_DEVICE void multiply_tile(const direct_params &p, const direct_tile &tile, worker *w, float (&d)[128]) {
    if constexpr (WIDTH > FV_TILE_ROWS)
        if (tile.width != WIDTH) return multiply_tile<KIND, WIDTH - width_step(KIND)>(p, tile, w, d);
    direct_shared *s = shared();
    const int stages = fv_stage_count(tile.depth), bytes = stage_bytes(WIDTH);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, w->stage++, w->offset += bytes) {
        if (wraps(KIND, w->offset, bytes)) w->offset = 0;
        const uint32_t at = fv_shared_address(s->buffer) + w->offset, slot = w->stage % SLOTS;
        const int padding =
            KIND == WGRAD ? max(FV_STAGE_DEPTH - (tile.depth - stage * FV_STAGE_DEPTH), 0) : 0;
        await(&s->fetched[slot], w->stage / SLOTS & 1);
        multiply_stage<KIND, WIDTH>(d, fv_descriptor(at + w->warp / 4 * FV_PANEL_BYTES),
                                    fv_descriptor(at + 2 * FV_PANEL_BYTES, FV_PANEL_BYTES),
                                    min(padding >> 4, 3), stage > 0);
        store_due_pieces<KIND>(p, w->warp, stage, stages, &w->held);
        fv_wgmma_wait<0>();
        fv_wgmma_pin(d);
        if (fv_lane() < CLUSTER) fv_cluster_arrive(fv_lane(), fv_shared_address(&s->empty[slot]));
    }
}

template <int KIND>
FV_DEVICE void multiply_tiles(const direct_params &p, int warp) {
    worker w = {warp};
    float d[128] = {};
#pragma unroll 1
    for (uint32_t number = 0;; number++) {
        const direct_tile tile = await_tile(number);
        if (tile.depth < 0) break;
        multiply_tile<KIND>(p, tile, &w, d);
        hold<KIND>(tile, warp, d, &w.held);
    }
    store_last_tile<KIND>(p, warp, &w.held);
}
