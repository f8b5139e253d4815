/* The key pass's shared memory, and the warpgroup that fills it. See sm90_key_pass.cuh. */
#pragma once

#include "ops/attention_backward/sm90_round.cuh"

enum {
    KEY_STAGES = 7,
    OPERANDS = 4,
    SLICE_COLUMNS = OPERANDS * FV_PANEL_COLUMNS,
    STAGE_BYTES = OPERANDS * FV_PANEL_BYTES
};

struct key_pass_tiles {
    char stage[KEY_STAGES][STAGE_BYTES];
};

struct key_pass_state {
    key_item task[KEY_STAGES];                           /* with an operand; a count of 0 ends the pass */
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
    for (int s = 0; s < KEY_STAGES; s++) fv_pipe_init(&state->pipe[s], 2, true);
}

/* Whether block b has any of a task's entries [first, first + count). */
FV_DEVICE bool has_entries(key_item task, int b, int32_t first, int32_t count) {
    return b == 0 ? first < task.first_end : task.second_start < min(first + count, (int32_t)task.count);
}

FV_DEVICE void send_stage(key_pass_state *state, ring_place *at) {
    fv_pipe_send(&state->pipe[at->stage]);
    fv_pipe_post(&state->pipe[at->stage]);
    ring_advance(at);
}

/* Copies `bytes` to the stage's `extra`. */
FV_DEVICE void send_extra(key_pass_state *state, const ring_place *at, uint32_t thread, const void *from,
                          uint32_t bytes) {
    if (thread < bytes / FV_CHUNK_BYTES)
        fv_copy_async(fv_shared_address(state->extra[at->stage]) + thread * FV_CHUNK_BYTES,
                      (const char *)from + thread * FV_CHUNK_BYTES, true);
}

/* Row r + 16 * i of a tile is its entry 4 * r + i, so that a thread's four slots are one load. */
FV_DEVICE void send_tile(const round_params *p, uint32_t smem, key_pass_state *state, ring_place *at,
                         uint32_t thread, key_item task, const char *weights, const int32_t *keys,
                         int32_t first, uint4 loaded) {
    const uint32_t slots[FV_GATHER_ROWS] = {loaded.x, loaded.y, loaded.z, loaded.w};
    uint32_t target = smem + at->stage * STAGE_BYTES + fv_swizzle((int)(thread / 8), (int)(thread % 8));
    fv_pipe_reserve(&state->pipe[at->stage], at->use);
#pragma unroll
    for (int b = 0; b < 2; b++) {
        if (!has_entries(task, b, first, FV_TILE_ROWS)) continue;
        fv_row_sources rows;
#pragma unroll
        for (int i = 0; i < FV_GATHER_ROWS; i++) {
            uint32_t slot = slots[i] >> 16 * b & NO_SLOT;
            rows.from[i] =
                weights + b * p->block_bytes + fv_swizzle<SLOT_BYTES>((int)slot, (int)(thread % 8));
            rows.live[i] = slot != NO_SLOT;
        }
        fv_gather_to<0, 2, true>(target + 2 * b * FV_PANEL_BYTES, rows);
    }
    send_extra(state, at, thread, keys + first, FV_TILE_ROWS * sizeof(int32_t));
    send_stage(state, at);
}

FV_DEVICE void send_task(const round_params *p, uint32_t smem, key_pass_state *state, ring_place *at,
                         key_item task) {
    uint32_t thread = fv_kept(threadIdx.x);
    int64_t place = (int64_t)task.group * p->group_entries + task.first;
    const uint4 *slots = (const uint4 *)(p->entry_slots + place) + thread / 8;
    uint4 ahead[2] = {};
#pragma unroll
    for (int n = 0; n < 2; n++)
        if (n * FV_TILE_ROWS < task.count) ahead[n] = __ldg(slots + n * FV_TILE_ROWS / 4);

    int32_t pair = task.group / p->windows, window = task.group - pair * p->windows;
    const char *weights = p->keys.weights + 2 * pair * p->block_bytes;
#pragma unroll 1
    for (int n = 0; n < OPERANDS; n++) {
        if (!has_entries(task, n / 2, 0, task.count) || (n % 2 && task.column == FV_VALUE_DIM)) continue;
        const fv_tensor *operand = n % 2 ? &p->a.dout : &p->a.in.q;
        fv_row_sources rows = fv_head_sources(
            operand, fv_head_block_at(p->keys.first + 2 * pair + n / 2, (int)operand->shape[1]), task.column);
        fv_pipe_reserve(&state->pipe[at->stage], at->use);
        if (task.column < FV_VALUE_DIM)
            fv_gather<0, OPERANDS, true>(smem + at->stage * STAGE_BYTES, rows);
        else
            fv_gather<0, 1, true>(smem + at->stage * STAGE_BYTES, rows);
        if (n % 2 == 0) send_extra(state, at, thread, weights + n / 2 * p->block_bytes, RESIDUAL_BYTES);
        if (thread == 0) state->task[at->stage] = task;
        send_stage(state, at);
    }

    weights += RESIDUAL_BYTES + (int64_t)window * WINDOW_SLOTS * SLOT_BYTES;
#pragma unroll 1
    for (int32_t first = 0; first < task.count;) {
#pragma unroll
        for (int n = 0; n < 2 && first < task.count; n++, first += FV_TILE_ROWS) {
            send_tile(p, smem, state, at, thread, task, weights, p->entry_keys + place, first, ahead[n]);
            if (first + 2 * FV_TILE_ROWS < task.count)
                ahead[n] = __ldg(slots + (first + 2 * FV_TILE_ROWS) / 4);
        }
    }
}

/* The same in every lane already; now the compiler knows. */
FV_DEVICE key_item uniform_task(key_item task) {
    int32_t words[4];
    memcpy(words, &task, sizeof words);
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = fv_uniform(words[i]);
    memcpy(&task, words, sizeof words);
    return task;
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
            /* Where all the sums fit in L2, an item's two wide slices run together and share its weights. */
            if (p->a.dkv.shape[0] <= RANGE_KEYS / 2 && slice < 2) slice = ticket % 2, item = ticket / 2;
            key_item task = uniform_task(range_items(p, range)[item]);
            task.column = (int16_t)(slice * SLICE_COLUMNS);
            send_task(p, fv_shared_address(sh), state, &at, task);
        }
    }
    fv_pipe_reserve(&state->pipe[at.stage], at.use);
    if (threadIdx.x == 0) state->task[at.stage] = {};
    send_stage(state, &at);
    fv_pipe_drain();
}
