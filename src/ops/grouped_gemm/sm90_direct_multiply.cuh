/* The direct kernel's warpgroups that multiply and store. */
#pragma once

#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/fragment.cuh"
#include "ops/grouped_gemm/sm90_direct.cuh"

enum { PANELS = FV_RIGHT_ROWS / FV_TILE_ROWS };

/* A tile's rounded sums wait in registers, and leave a panel at a time during the next tile. Loads queue
 * behind stores, so these are spread over up to this many stages. */
enum { STORING_STAGES = 8 };

struct held_result {
    fv_fragment panels[PANELS];
    int expert, left_row, right_row, right_rows;
    int next, count; /* of its panels */
    int slot;        /* of the staging */
};

/* In a product of tokens, the map of the results has a matrix of the 64 rows before each one. So a box can
 * stop at the tile's last. */
template <int KIND>
FV_DEVICE fv_stack_place out_box(const held_result &held) {
    const int first = held.right_row + held.next * FV_TILE_ROWS;
    if (KIND == WGRAD) return {held.expert, held.left_row, 2 * first};
    const int rows = min(held.right_rows - held.next * FV_TILE_ROWS, (int)FV_TILE_ROWS);
    return {first + rows, FV_TILE_ROWS - rows, 2 * held.left_row};
}

template <int KIND>
FV_DEVICE void store_panel(const direct_params &p, int group, held_result *held) {
    constexpr bool FLIPPED = KIND != WGRAD;
    const uint32_t panel =
        fv_shared_address(shared()->buffer) + ring_bytes(KIND) + (2 * held->slot + group) * FV_PANEL_BYTES;
    const uint32_t own = panel + fv_fragment_offset<FLIPPED>(fv_warp_in_group());
    fv_bulk_wait_read<staged_panels(KIND) - 1>();
    sync_group(group);
    if (held->next == 0) fv_store_fragment<FLIPPED>(own, held->panels[0]);
    if (held->next == 1) fv_store_fragment<FLIPPED>(own, held->panels[1]);
    if (held->next == 2) fv_store_fragment<FLIPPED>(own, held->panels[2]);
    if (held->next == 3) fv_store_fragment<FLIPPED>(own, held->panels[3]);
    fv_fence_async_shared();
    sync_group(group);
    /* A weight gradient would push its own operands out of L2. */
    if (threadIdx.x % FV_WARPGROUP == 0)
        fv_stack_store(&p.out_map, out_box<KIND>(*held), panel, fv_cache_policy(KIND == WGRAD));
    fv_bulk_commit();
    held->next++;
    held->slot = (held->slot + 1) % staged_panels(KIND);
}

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
    int group;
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
    const int stages = fv_stage_count(tile.depth), storing = min(stages, (int)STORING_STAGES);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, w->stage++, w->offset += stage_bytes(WIDTH)) {
        if (wraps(KIND, w->offset, stage_bytes(WIDTH))) w->offset = 0;
        const uint32_t at = fv_shared_address(s->buffer) + w->offset, slot = w->stage % SLOTS;
        const int padding =
            KIND == WGRAD ? max(FV_STAGE_DEPTH - (tile.depth - stage * FV_STAGE_DEPTH), 0) : 0;
        await(&s->fetched[slot], w->stage / SLOTS & 1);
        multiply_stage<KIND, WIDTH>(d, fv_descriptor(at + w->group * FV_PANEL_BYTES),
                                    fv_descriptor(at + 2 * FV_PANEL_BYTES, FV_PANEL_BYTES),
                                    min(padding >> 4, 3), stage > 0);
#pragma unroll 1
        while (w->held.next < w->held.count && w->held.next * storing < PANELS * (stage + 1))
            store_panel<KIND>(p, w->group, &w->held);
        fv_wgmma_wait<0>();
        fv_wgmma_pin(d);
        if (fv_lane() < CLUSTER) fv_cluster_arrive(fv_lane(), fv_shared_address(&s->empty[slot]));
    }
}

template <int KIND>
FV_DEVICE void multiply_tiles(const direct_params &p, int group) {
    worker w = {group};
    held_result &held = w.held;
    float d[128] = {};
#pragma unroll 1
    for (uint32_t number = 0;; number++) {
        const direct_tile tile = await_tile(number);
        if (tile.depth < 0) break;
        multiply_tile<KIND>(p, tile, &w, d);
#pragma unroll
        for (int i = 0; i < PANELS; i++) held.panels[i] = fv_round_fragment<FV_BFLOAT16>(d + 32 * i);
        held.expert = tile.expert, held.left_row = tile.left_row + group * FV_TILE_ROWS;
        held.right_row = tile.right_row, held.right_rows = tile.right_rows;
        held.next = 0, held.count = (tile.right_rows + FV_TILE_ROWS - 1) / FV_TILE_ROWS;
    }
#pragma unroll 1
    while (held.next < held.count) store_panel<KIND>(p, group, &held);
    fv_bulk_wait_read<0>();
}
