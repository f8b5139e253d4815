/* The backward's pass by key:  dkv^T += q^T ds + (dout - residual * q)^T p,  added into the float32 sums.
 *
 * A task is a slice of 256 columns (or the last 64) of one item. Its four operands are q and dout of each
 * block of the pair; they meet ds and p of that block. The product is transposed so that eight lanes hold 128
 * contiguous bytes of one key's sums, which is what the path to L2 moves best.
 *
 * Warps     0-3   draw tasks; load each operand, and then tiles of 64 entries' ds and p
 *           4-11  keep 32 columns of every operand in registers; multiply and add. One warpgroup multiplies
 *                 while the other adds. In the narrow slice they take tiles in turn, and two warps share a
 * tile's keys Shared    a ring of stages, each four panels: an operand's columns, or a tile's partner for
 * each operand */
#pragma once

#include "gpu/tile/fragment.cuh"
#include "ops/attention_backward/sm90_round.cuh"

enum { KEY_STAGES = 7, OPERANDS = 4, SLICE_COLUMNS = OPERANDS * FV_PANEL_COLUMNS };

struct key_pass_tiles {
    char stage[KEY_STAGES][OPERANDS * FV_PANEL_BYTES];
};

struct alignas(16) key_note {
    int32_t users;  /* bit b: the task or tile has entries of block b */
    int32_t tiles;  /* with an operand: the task's tiles; 0 ends the pass */
    int32_t column; /* with an operand: where the slice starts */
};

struct key_pass_state {
    key_note note[KEY_STAGES];
    alignas(16) int32_t extra[KEY_STAGES][FV_TILE_ROWS]; /* with q: its residuals; with a tile: its keys */
    fv_pipe pipe[KEY_STAGES];
    fv_tickets tickets;
};

struct ring_place {
    uint32_t stage, use;
};

FV_DEVICE void ring_advance(ring_place *at) {
    if (++at->stage == KEY_STAGES) at->stage = 0, at->use++;
}

FV_DEVICE void key_pass_init(key_pass_state *state) {
    for (int s = 0; s < KEY_STAGES; s++) fv_pipe_init(&state->pipe[s], 8, true);
}

FV_DEVICE void send_stage(key_pass_state *state, ring_place *at, key_note note) {
    fv_pipe_send(&state->pipe[at->stage]);
    if (threadIdx.x % FV_WARPGROUP == 0) state->note[at->stage] = note;
    fv_pipe_post(&state->pipe[at->stage]);
    ring_advance(at);
}

/* Lane l holds entries l and l + 32 of a tile. */
struct entry_tile {
    key_entry half[2];
};

FV_DEVICE entry_tile load_entries(const key_entry *entries, int32_t first, int32_t count) {
    entry_tile tile;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int32_t n = first + 32 * i + fv_lane();
        tile.half[i] = {FV_DEAD, ~0u};
        if (n < count) tile.half[i] = entries[n];
    }
    return tile;
}

FV_DEVICE void send_tile(const round_params *p, uint32_t smem, key_pass_state *state, ring_place *at,
                         const char *weights, entry_tile tile) {
    uint32_t missing = tile.half[0].slots & tile.half[1].slots;
    int32_t users = (__any_sync(~0u, (missing & NO_SLOT) != NO_SLOT) ? 1 : 0) |
                    (__any_sync(~0u, missing >> 16 != NO_SLOT) ? 2 : 0);
    uint32_t panels = smem + at->stage * OPERANDS * FV_PANEL_BYTES;
    fv_pipe_reserve(&state->pipe[at->stage], at->use);
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++) {
        uint32_t slots = __shfl_sync(~0u, tile.half[i / 2].slots, fv_gather_row(i % 2));
#pragma unroll
        for (int b = 0; b < 2; b++) {
            if (!(users >> b & 1)) continue;
            uint32_t slot = slots >> 16 * b & NO_SLOT;
            const char *from = weights + b * p->block_bytes +
                               (slot / FV_TILE_ROWS * WEIGHT_TILE_BYTES +
                                fv_swizzle((int)(slot % FV_TILE_ROWS), fv_gather_chunk()));
#pragma unroll
            for (int n = 2 * b; n < 2 * b + 2; n++)
                fv_copy_async(fv_gather_target(panels + n * FV_PANEL_BYTES, i), from + n % 2 * FV_PANEL_BYTES,
                              slot != NO_SLOT);
        }
    }
    if (fv_warp_in_group() == 0)
        for (int i = 0; i < 2; i++) state->extra[at->stage][32 * i + fv_lane()] = tile.half[i].key;
    send_stage(state, at, {users, 0, 0});
}

FV_DEVICE void send_task(const round_params *p, uint32_t smem, key_pass_state *state, ring_place *at,
                         key_item item, int32_t column) {
    const key_entry *entries = p->entries + (int64_t)item.group * p->group_entries + item.first;
    entry_tile next = load_entries(entries, 0, item.count),
               later = load_entries(entries, FV_TILE_ROWS, item.count);
    int32_t pair = item.group / p->windows, window = item.group - pair * p->windows;

    const char *weights = p->keys.weights + 2 * pair * p->block_bytes;
    key_note note = {item.users, (item.count + FV_TILE_ROWS - 1) / FV_TILE_ROWS, column};
#pragma unroll 1
    for (int n = 0; n < OPERANDS; n++) {
        if (!(item.users >> n / 2 & 1) || (n % 2 && column == FV_VALUE_DIM)) continue;
        const fv_tensor *operand = n % 2 ? &p->a.dout : &p->a.in.q;
        fv_head_block block = fv_head_block_at(p->keys.first + 2 * pair + n / 2, (int)operand->shape[1]);
        uint32_t panels = smem + at->stage * OPERANDS * FV_PANEL_BYTES;
        fv_pipe_reserve(&state->pipe[at->stage], at->use);
        if (column < FV_VALUE_DIM)
            fv_gather_heads<OPERANDS>(panels, operand, block, column);
        else
            fv_gather_heads<1>(panels, operand, block, column);
        if (n % 2 == 0 && threadIdx.x < RESIDUAL_BYTES / FV_CHUNK_BYTES)
            fv_copy_async(fv_shared_address(state->extra[at->stage]) + threadIdx.x * FV_CHUNK_BYTES,
                          weights + n / 2 * p->block_bytes + threadIdx.x * FV_CHUNK_BYTES, true);
        send_stage(state, at, note);
    }

    weights += RESIDUAL_BYTES + (int64_t)window * (WINDOW_SLOTS / FV_TILE_ROWS * WEIGHT_TILE_BYTES);
#pragma unroll 1
    for (int32_t first = 0; first < item.count; first += FV_TILE_ROWS) {
        entry_tile tile = next;
        next = later;
        later = load_entries(entries, first + 2 * FV_TILE_ROWS, item.count);
        send_tile(p, smem, state, at, weights, tile);
    }
}

/* All thread blocks go through the ranges in one order, so the sums being added to stay in L2. */
template <int D>
FV_DEVICE void feed_key_pass(const round_params *p, key_pass_tiles *sh, key_pass_state *state) {
    constexpr int SLICES = (D + SLICE_COLUMNS - 1) / SLICE_COLUMNS;
    ring_place at = {0, 0};
    for (int range = 0; range < p->ranges; range++) {
        int32_t items = fv_uniform(p->counters->items[range]);
        while (items) {
            int32_t ticket = fv_draw_ticket(&state->tickets, &p->counters->item_tickets[range]);
            if (ticket >= SLICES * items) break;
            int slice = (ticket >= items) + (ticket >= 2 * items), item = ticket - slice * items;
            if (p->slices_together && slice < 2) slice = ticket % 2, item = ticket / 2;
            send_task(p, fv_shared_address(sh), state, &at, p->items[(int64_t)range * p->groups + item],
                      slice * SLICE_COLUMNS);
        }
    }
    fv_pipe_reserve(&state->pipe[at.stage], at.use);
    send_stage(state, &at, {0, 0, 0});
    fv_copy_commit();
    fv_copy_wait<0>();
}

/* Adds a warp's 32 columns for the groups of eight keys whose bit in `mine` is set. */
template <int D>
FV_DEVICE void add_tile(char *sums, const float (&d)[2][32], const int2 (&keys)[8], uint32_t mine) {
#pragma unroll
    for (int e = 0; e < 16; e++) {
        int32_t key = e % 2 ? keys[e / 2].y : keys[e / 2].x;
        int at = e / 2 * 4 + e % 2;
        fv_add4((float *)(sums + (uint64_t)(uint32_t)key * (D * sizeof(float))), d[0][at], d[0][at + 2],
                d[1][at], d[1][at + 2], key >= 0 && mine >> e / 2 & 1);
    }
}

/* A warp's 32 columns of an operand, as two blocks of the product's rows. */
struct operand_strip {
    fv_fragment block[2];
};

FV_DEVICE operand_strip load_strip(key_pass_tiles *sh, key_pass_state *state, const ring_place *at,
                                   int strip) {
    fv_pipe_await(&state->pipe[at->stage], at->use);
    uint32_t panel = fv_shared_address(sh->stage[at->stage]) + strip / 2 * FV_PANEL_BYTES;
    return {{fv_load_fragment<true>(panel, strip % 2 * 2), fv_load_fragment<true>(panel, strip % 2 * 2 + 1)}};
}

FV_DEVICE void leave_stage(key_pass_state *state, ring_place *at) {
    fv_pipe_release(&state->pipe[at->stage]);
    ring_advance(at);
}

/* Takes a head block's two operands from the ring. */
template <int TYPE>
FV_DEVICE void load_operands(operand_strip *operands, key_pass_tiles *sh, key_pass_state *state,
                             ring_place *at, int strip, bool narrow) {
    operands[0] = load_strip(sh, state, at, strip);
    uint32_t residuals[8];
#pragma unroll
    for (int j = 0; j < 8; j++) residuals[j] = (uint32_t)state->extra[at->stage][4 * j + fv_lane() % 4];
    leave_stage(state, at);
    if (!narrow) {
        operands[1] = load_strip(sh, state, at, strip);
        leave_stage(state, at);
    }
#pragma unroll
    for (int e = 0; e < 32; e++) {
        uint32_t *dout = &operands[1].block[e / 16].step[e / 4 % 4][e % 4];
        *dout = fv_fma_pairs<TYPE>(residuals[e % 16 / 2], operands[0].block[e / 16].step[e / 4 % 4][e % 4],
                                   *dout);
    }
}

template <int TYPE>
FV_DEVICE void start_tile(float (&d)[2][32], const operand_strip (&operands)[OPERANDS], uint32_t panels,
                          int32_t users) {
    fv_wgmma_pin(d[0]);
    fv_wgmma_pin(d[1]);
#pragma unroll
    for (int b = 0; b < 2; b++) {
        if (!(users >> b & 1)) continue;
        fv_wgmma_fence();
#pragma unroll
        for (int e = 0; e < 16; e++) {
            int n = 2 * b + e / 8, k = e / 2 % 4;
            fv_wgmma_from_registers<TYPE, 64, false>(
                d[e % 2], operands[n].block[e % 2].step[k],
                fv_descriptor_advance(fv_descriptor(panels), n * FV_PANEL_BYTES + 32 * k), true);
        }
        fv_wgmma_commit();
    }
}

template <int TYPE, int D>
FV_DEVICE void run_key_pass(const round_params *p, key_pass_tiles *sh, key_pass_state *state, int warp) {
    for (ring_place at = {0, 0};;) {
        fv_pipe_await(&state->pipe[at.stage], at.use);
        key_note task = state->note[at.stage];
        task = {fv_uniform(task.users), fv_uniform(task.tiles), fv_uniform(task.column)};
        if (task.tiles == 0) return;
        bool narrow = D > FV_VALUE_DIM && task.column == FV_VALUE_DIM;
        int strip = narrow ? warp % 2 : warp;

        operand_strip operands[OPERANDS] = {};
#pragma unroll
        for (int b = 0; b < 2; b++)
            if (task.users >> b & 1) load_operands<TYPE>(operands + 2 * b, sh, state, &at, strip, narrow);

        char *sums = (char *)(p->sums.dkv + task.column + 32 * strip + fv_lane() / 4 * 4);
        for (int32_t tile = 0; tile < task.tiles; tile++) {
            fv_pipe_await(&state->pipe[at.stage], at.use);
            if (narrow && tile % 2 != warp / 4) {
                leave_stage(state, &at);
                continue;
            }
            float d[2][32] = {};
            start_tile<TYPE>(d, operands, fv_shared_address(sh->stage[at.stage]),
                             fv_uniform(state->note[at.stage].users));
            int2 keys[8];
#pragma unroll
            for (int j = 0; j < 8; j++)
                keys[j] = *(const int2 *)&state->extra[at.stage][8 * j + 2 * (fv_lane() % 4)];
            fv_wgmma_wait<0>();
            fv_wgmma_pin(d[0]);
            fv_wgmma_pin(d[1]);
            leave_stage(state, &at);
            add_tile<D>(sums, d, keys, narrow ? 0x55u << warp / 2 % 2 : 0xffu);
        }
    }
}
