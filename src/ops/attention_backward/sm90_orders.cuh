/* The warp that goes through the rows' ids, and orders each tile that has a live slot. See sm90.cu.
 *
 * It has few registers and a tile's time to spare, so it reads nothing ahead. */
#pragma once

#include "gpu/tile/tile_walk.cuh"
#include "ops/attention_backward/sm90_lists.cuh"
#include "ops/attention_backward/sm90_prefetch.cuh"
#include "ops/attention_backward/sm90_tickets.cuh"

/* Lane l has slots l and l + 32: their keys, or the entries of a list. */
struct tile_keys {
    int32_t of[2];
};

FV_DEVICE tile_keys read_tile(const backward_params *p, int32_t index, fv_row_slots slots, bool listed,
                              int32_t tile) {
    const fv_attention_inputs *in = &p->a.in;
    int32_t first = tile * FV_TILE_ROWS, slot = first + fv_lane();
    tile_keys keys = {FV_DEAD, FV_DEAD};
    if (listed) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (slot + 32 * i < slots.end) keys.of[i] = list_of(p, index)[slot + 32 * i];
    } else if (first < fv_listed_slots(in, slots)) {
        fv_read_slot_keys(keys.of, &in->indices, band_at(p, index, 0).token, slot, 32, slots.pool_end,
                          in->kv.shape[0]);
    } else {
        keys = {fv_implied_key(slots, slot), fv_implied_key(slots, slot + 32)};
    }
    return keys;
}

FV_DEVICE bool any_live(tile_keys keys) { return __any_sync(~0u, max(keys.of[0], keys.of[1]) >= 0); }

FV_DEVICE bool any_repeated(tile_keys keys) {
    bool same = false;
#pragma unroll
    for (int32_t key : keys.of) same |= __shfl_xor_sync(~0u, key, 1) == key && key >= 0;
    return __any_sync(~0u, same);
}

/* Writes the thread block's n-th. */
template <bool REPEATABLE>
FV_DEVICE void write_order(const backward_params *p, backward_shared *sh, uint32_t n, tile_keys keys,
                           bool listed, bool mending, int32_t next, uint32_t lap, uint32_t nth) {
    tile_order *order = &sh->order[n % 2];
    fv_pipe_reserve(&order->pipe, n / 2);
    uint64_t live = fv_slots_where(keys.of[0] >= 0, keys.of[1] >= 0);
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        uint64_t own = listed ? live & fv_slots_where(keys.of[0] >> band & 1, keys.of[1] >> band & 1) : live;
        if (fv_lane() == 0) order->live_in[band] = own;
    }
    /* The first slot of a shared tile is live. */
    bool shared =
        !mending && (partners_split_token(p) || (listed && keys.of[0] >= 0 && keys.of[0] & SHARED_ENTRY));
    if (listed) keys = {keys.of[0] >> ENTRY_SHIFT, keys.of[1] >> ENTRY_SHIFT};
    bool repeats = any_repeated(keys);
    if ((repeats || nth == 0) && fv_lane() == 0) sh->repeats = repeats;
    int32_t last_key = __reduce_max_sync(~0u, max(keys.of[0], keys.of[1]));
#pragma unroll
    for (int i = 0; i < 2; i++)
        order->keys[fv_lane() + 32 * i] =
            keys.of[i] >= 0 ? keys.of[i] : ~(int32_t)((2 * blockIdx.x + fv_lane() + 32 * i) % SPARE_ROWS);
    if (fv_lane() == 0)
        order->live = live, order->next = next, order->last_key = last_key, order->shared = shared,
        order->nth = nth;
    fv_arrive(&order->pipe.full);
    if (p->laps) request_prefetch(order, (int32_t)lap);
#pragma unroll
    for (int i = 0; REPEATABLE && i < 2; i++)
        order->scales[fv_lane() + 32 * i] = keys.of[i] < 0 ? 0 : fv_key_scale(&p->sums.keys, keys.of[i]);
}

template <bool REPEATABLE>
FV_DEVICE void run_orders(const backward_params *p, backward_shared *sh) {
    const fv_attention_inputs *in = &p->a.in;
    uint32_t tiles = 0, sweeps = 0, rows = 0;
    int32_t row_tiles = p->pace.least;
    for (int32_t index = (int32_t)blockIdx.x, next = 0; index != FV_NO_BLOCK; index = next) {
        /* A row is much like the one before. */
        bool paced = p->laps && index < p->pace.last && row_tiles >= p->pace.least;
        row_tiles = 0;
        for (bool mending = false;; mending = true) {
            /* Or what follows from it would be kept for a second sweep, in registers that there are not. */
            index = fv_uniform(index);
            int32_t length = p->list_lengths ? p->list_lengths[index] : NOT_LISTED;
            fv_row_slots slots = fv_slots_of(in, band_at(p, index, 0).token);
            bool listed = length != NOT_LISTED;
            if (listed) slots.end = length;
            if (!band_at(p, index, 0).count) slots = {}; /* the partner of an odd last token */
            int32_t count = tiles_for(slots.end);
            timetable_entry entry = look_up(&p->pace, index & -p->cluster, count);
            int32_t first = entry.first_tile;
            /* An order says whether it is the row's last, so a tile is held until the next is found. */
            tile_keys held = {FV_DEAD, FV_DEAD};
            bool begun = false;
            /* The last order's wait for its time comes late, or it would hold up the next one's reads. */
            auto let_start = [&] {
                /* With adders, an order comes later, and a wait that L2 does not need costs more. */
                float slack = sh->order[tiles % 2].slack;
                if (paced && !mending)
                    keep_pace(&p->pace, entry, row_tiles, REPEATABLE ? slack * fmaxf(slack, 1) : slack);
                fv_arrive(&sh->order[(tiles - 1) % 2].ready);
                if (entry.weight != TILE_STEPS && fv_lane() == 0)
                    count_steps(&p->pace, entry.weight - TILE_STEPS);
                row_tiles++;
            };
#pragma unroll 1
            for (int32_t tile = first; tile <= first + count; tile++) {
                bool wrapped = tile >= count, last = tile == first + count;
                tile_keys keys = held;
                if (!last)
                    keys = read_tile(p, fv_uniform(index), slots, listed, wrapped ? tile - count : tile);
                if (!last && !any_live(keys)) continue;
                if (last || any_live(held)) {
                    if (begun) let_start();
                    if (last && !mending) next = draw_block(p, sh, rows++);
                    write_order<REPEATABLE>(p, sh, tiles, held, listed, mending, last ? next : FV_SAME_BLOCK,
                                            entry.lap + wrapped, row_tiles);
                    tiles++, begun = true;
                }
                held = keys;
            }
            let_start();
            if (must_mend(p, sh, sweeps++, mending)) continue;
            if (fv_lane() == 0) count_steps(&p->pace, TILE_STEPS * p->pace.tiles - entry.weight * row_tiles);
            break;
        }
    }
    if (p->laps) request_prefetch(&sh->order[tiles % 2], NO_MORE_LAPS);
}
