/* Brings the rows that a token's slots name into padded tiles, 32 slots a step, for two groups of four
 * warps. Dead slots become zeros, and a tile of dead slots is passed over. A kernel's loop is
 *
 *     for (fv_stream_start; fv_stream_next; ) { scores and fv_stream_copy; fv_stream_midway; sums; }
 *
 * All warps meet once a step. With three stages the second group does so midway, which keeps it part of a
 * step behind the first: one group's products then fill the time that the other spends between its own. */
#pragma once

#include "gpu/ptx/sync.cuh"
#include "gpu/tile/key_window.cuh"
#include "gpu/tile/padded.cuh"

enum { FV_LEAST_WINDOW = 512, FV_MOST_WINDOW = FV_WINDOW_BATCH * FV_PADDED_THREADS };

/* Shared memory holds the kernel's own struct, then the stages, then a window of keys, and with three stages
 * `spare` bytes more for the kernel. */
struct fv_stream_layout {
    uint32_t stages, window; /* the window's slots are a power of two */
    uint32_t resident;       /* blocks on the whole chip, at the largest DIM */
    uint32_t window_offset, spare_offset, bytes;
};

template <typename Own, int DIM>
static fv_stream_layout fv_stream_lay_out(const fv_device *device, uint32_t spare = 0) {
    constexpr uint32_t LEAST = sizeof(Own) + 2 * sizeof(fv_padded<DIM>) + FV_LEAST_WINDOW * sizeof(int32_t);
    static_assert(LEAST <= FV_LEAST_SHARED_BYTES, "must fit every chip");
    uint32_t room = device->shared_bytes;
    fv_stream_layout layout = {LEAST + sizeof(fv_padded<DIM>) + spare <= room ? 3u : 2u, FV_MOST_WINDOW,
                               (uint32_t)device->processors};
    layout.window_offset = sizeof(Own) + layout.stages * sizeof(fv_padded<DIM>);
    if (layout.stages == 2) spare = 0;
    while (layout.window_offset + layout.window * sizeof(int32_t) + spare > room) layout.window /= 2;
    layout.spare_offset = layout.window_offset + layout.window * sizeof(int32_t);
    layout.bytes = layout.spare_offset + spare;
    return layout;
}

template <int DIM>
struct fv_key_stream {
    const fv_stream_layout *layout;
    const fv_attention_inputs *in;
    fv_padded<DIM> *stages;
    int token, length, group;
    int slot;                 /* this step's first */
    uint32_t stage;           /* where it is */
    uint32_t live, next_live; /* a bit for each slot */
    fv_row_copy copy;         /* of the next tile */
};

FV_DEVICE void fv_sync_group(int group) { fv_barrier_sync(2 + group, FV_WARPGROUP); }

template <int DIM>
FV_DEVICE int32_t *fv_stream_keys(const fv_key_stream<DIM> *s, int slot) {
    return (int32_t *)(fv_shared_memory() + s->layout->window_offset) + (slot & (s->layout->window - 1));
}

template <int DIM>
FV_DEVICE void fv_stream_read_keys(const fv_key_stream<DIM> *s, int first, fv_row_slots slots) {
    fv_read_keys<FV_PADDED_THREADS>(fv_stream_keys(s, 0), s->layout->window, s->in, s->token, first, slots);
}

/* The stages are the kernel's to use until fv_stream_start, which must come after a __syncthreads. */
template <int DIM>
FV_DEVICE fv_key_stream<DIM> fv_stream_open(const fv_stream_layout *layout, const fv_attention_inputs *in,
                                            fv_padded<DIM> *stages, int token) {
    fv_row_slots slots = fv_slots_of(in, token);
    fv_key_stream<DIM> s = {layout,
                            in,
                            stages,
                            token,
                            fv_uniform(slots.end),
                            fv_uniform((int)(threadIdx.x / FV_WARPGROUP)),
                            -FV_PADDED_ROWS,
                            layout->stages - 1};
    fv_stream_read_keys(&s, 0, slots);
    return s;
}

template <int DIM>
FV_DEVICE uint32_t fv_stream_next_stage(const fv_key_stream<DIM> *s) {
    return s->stage + 1 == s->layout->stages ? 0 : s->stage + 1;
}

/* Plans the next tile's copy. It has no branch, so that its waits can lie among the products. Past the row's
 * end the window holds dead slots, or keys of this row that are copied for nothing. */
template <int DIM>
FV_DEVICE void fv_stream_plan(fv_key_stream<DIM> *s) {
    const int32_t *keys = fv_stream_keys(s, s->slot + FV_PADDED_ROWS);

    int32_t key = keys[fv_own_row()];
    s->next_live = fv_live_slots(keys);
    s->copy = fv_plan_row_copy(&s->stages[fv_stream_next_stage(s)], fv_key_row(s->in, max(key, 0)),
                               key == FV_DEAD ? 0 : (int)s->in->kv.shape[1]);
}

/* Call it with each `part` from 0 to PARTS - 1, between products. It copies three panels at a time: all at
 * once would hold up the loads of operands behind them. */
template <int PARTS, int DIM>
FV_DEVICE void fv_stream_copy(fv_key_stream<DIM> *s, int part) {
    if (part == 0) fv_stream_plan(s);
#pragma unroll
    for (int panel = 0; panel < DIM / 64; panel++)
        if (part == PARTS / 4 + panel / 3 * 3 * (PARTS / 2) / (DIM / 64)) fv_copy_panel(s->copy, panel);
}

template <int DIM>
FV_DEVICE bool fv_stream_lags(const fv_key_stream<DIM> *s) {
    return s->layout->stages > 2 && s->group;
}

FV_DEVICE void fv_stream_meet() {
    fv_copy_commit();
    fv_copy_wait<0>();
    fv_barrier_sync(1, FV_PADDED_THREADS);
}

template <int DIM>
FV_DEVICE void fv_stream_start(fv_key_stream<DIM> *s) {
    fv_stream_copy<1>(s, 0);
    if (fv_stream_lags(s)) fv_stream_meet();
}

/* From a dead tile, goes on to the last of its run, as far as the window of keys reaches. */
template <int DIM>
FV_DEVICE void fv_stream_leap(fv_key_stream<DIM> *s) {
    int end = min(s->length, ((s->slot + FV_PADDED_ROWS) | (int)(s->layout->window - 1)) + 1);
    while (s->slot + 2 * FV_PADDED_ROWS < end && !fv_live_slots(fv_stream_keys(s, s->slot + FV_PADDED_ROWS)))
        s->slot += FV_PADDED_ROWS;
}

/* Moves to the next tile that has a live slot. A group that is not `busy` only helps to copy, until the row
 * ends. After it says false, a __syncthreads frees the stages. */
template <int DIM>
FV_DEVICE bool fv_stream_next(fv_key_stream<DIM> *s, bool busy) {
    for (;;) {
        if (!fv_stream_lags(s)) fv_stream_meet();
        s->slot += FV_PADDED_ROWS, s->stage = fv_stream_next_stage(s), s->live = s->next_live;
        if (s->slot >= s->length) return false;
        int next = s->slot + FV_PADDED_ROWS;
        if (next < s->length && (next & (s->layout->window - 1)) == 0) {
            fv_stream_read_keys(s, next, fv_slots_of(s->in, s->token));
            __syncthreads();
        }
        if (s->live && busy) return true;
        if (!s->live) fv_stream_leap(s);
        fv_stream_plan(s);
        if (s->next_live) fv_copy_row<DIM>(s->copy);
        if (fv_stream_lags(s)) fv_stream_meet();
    }
}

/* A barrier for at least this warp's group. */
template <int DIM>
FV_DEVICE void fv_stream_midway(const fv_key_stream<DIM> *s) {
    if (fv_stream_lags(s))
        fv_stream_meet();
    else
        fv_sync_group(s->group);
}
