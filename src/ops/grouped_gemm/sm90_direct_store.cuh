/* How the direct kernel's results leave. A tile's rounded sums wait in registers, and go a piece at a time
 * during the next tile.
 *
 * In a product of tokens a piece is a warpgroup's panel. In a weight gradient it is a warp's rows of two
 * panels, since device memory takes 256 bytes of a row faster than two times 128. */
#pragma once

#include "gpu/tile/fragment.cuh"
#include "ops/grouped_gemm/sm90_direct.cuh"

enum { PANELS = FV_RIGHT_ROWS / FV_TILE_ROWS };

/* Loads queue behind stores, so these are spread over up to this many stages. */
enum { STORING_STAGES = 8 };

struct held_result {
    fv_fragment panels[PANELS];
    int expert, left_row, right_row, right_rows;
    int next; /* of its panels */
};

FV_DEVICE bool has_more(const held_result &held) { return held.next * FV_TILE_ROWS < held.right_rows; }

template <int KIND>
FV_DEVICE void hold(const direct_tile &tile, int warp, const float (&d)[128], held_result *held) {
#pragma unroll
    for (int i = 0; i < PANELS; i++) held->panels[i] = fv_round_fragment<FV_BFLOAT16>(d + 32 * i);
    held->expert = tile.expert;
    held->left_row = tile.left_row + (KIND == WGRAD ? warp * WARP_ROWS : warp / 4 * FV_TILE_ROWS);
    held->right_row = tile.right_row, held->right_rows = tile.right_rows;
    held->next = 0;
}

template <int KIND>
FV_DEVICE fv_stack_place out_box(const held_result &held) {
    const int first = held.right_row + held.next * FV_TILE_ROWS;
    if (KIND == WGRAD) return {held.expert, held.left_row, 2 * first};
    return box_of_tokens(first, held.right_row + held.right_rows, held.left_row);
}

/* For the threads that share a piece. */
template <int KIND>
FV_DEVICE void sync_piece(int warp) {
    if (KIND == WGRAD)
        __syncwarp();
    else
        sync_group(warp / 4);
}

/* Through the stagings that start at `offset` in the buffer. */
template <int KIND>
FV_DEVICE void store_piece(const direct_params &p, int warp, int offset, held_result *held) {
    constexpr bool FLIPPED = KIND != WGRAD;
    constexpr int COUNT = piece_panels(KIND),
                  BOX_BYTES = FLIPPED ? (int)FV_PANEL_BYTES : WARP_ROWS * FV_PANEL_ROW_BYTES;
    const uint32_t piece =
        fv_shared_address(shared()->buffer) + offset + (FLIPPED ? warp / 4 : warp) * COUNT * BOX_BYTES;
    const uint32_t own = piece + fv_fragment_offset<FLIPPED>(FLIPPED ? warp % 4 : 0);
    /* As a loop, this would index the panels by `next`, and so move them out of the registers. */
    const auto stage = [&](int i) {
        if (held->next == i - i % COUNT)
            fv_store_fragment<FLIPPED>(own + i % COUNT * BOX_BYTES, held->panels[i]);
    };
    stage(0), stage(1), stage(2), stage(3);
    fv_fence_async_shared();
    sync_piece<KIND>(warp);
    const bool leads = (!FLIPPED || warp % 4 == 0) && fv_elect();
    /* A weight gradient would push its own operands out of L2. */
#pragma unroll
    for (int i = 0; i < COUNT; i++, held->next++)
        if (leads && has_more(*held))
            fv_stack_store(&p.out_map, out_box<KIND>(*held), piece + i * BOX_BYTES,
                           fv_cache_policy(KIND == WGRAD));
    fv_bulk_commit();
}

/* Stores the pieces that are due in this one of a tile's stages. In a weight gradient, half of each group's
 * warps take their turns between those of the other half. */
template <int KIND>
FV_DEVICE void store_due_pieces(const direct_params &p, int warp, int stage, int stages, held_result *held) {
    const int storing = min(stages, (int)STORING_STAGES), lag = KIND == WGRAD ? warp / 2 % 2 : 0;
#pragma unroll 1
    while (has_more(*held) && (held->next + lag) * storing < PANELS * (stage + 1)) {
        fv_bulk_wait_read<0>();
        sync_piece<KIND>(warp);
        store_piece<KIND>(p, warp, ring_bytes(KIND), held);
    }
}

/* Once both groups have done with the ring, it has room for all of the last tile at once. */
template <int KIND>
FV_DEVICE void store_last_tile(const direct_params &p, int warp, held_result *held) {
    fv_barrier_sync(WORKERS_BARRIER, 2 * FV_WARPGROUP);
#pragma unroll 1
    for (int offset = 0; has_more(*held); offset += staging_bytes(KIND))
        store_piece<KIND>(p, warp, offset, held);
    fv_bulk_wait_read<0>();
}
