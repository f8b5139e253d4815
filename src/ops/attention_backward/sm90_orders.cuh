/* The warp that goes through the rows' ids, and orders each tile that has a live slot. See sm90.cu.
 *
 * It has few registers and a tile's time to spare, so its reads do not overlap. */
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
                           bool listed, bool mending, int32_t next, uint32_t lap, uint32_t nth,
                           int32_t tile) {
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
    bool has_mass = !mending && !p->sums.keys.round && !fv_is_window_key(&p->a.in, last_key);
    int32_t first_place = has_mass ? tile * FV_TILE_ROWS + listed * LISTED_PLACE : NO_MASS;
    if (fv_lane() == 0)
        order->live = live, order->next = next, order->last_key = last_key,
        order->kind = !live    ? EMPTY_TILE
                      : shared ? SHARED_TILE
                               : OWN_TILE,
        order->nth = nth, order->first_place = first_place;
    fv_arrive(&order->pipe.full);
    if (p->laps) request_prefetch(order, (int32_t)lap);
#pragma unroll
    for (int i = 0; REPEATABLE && i < 2; i++)
        order->scales[fv_lane() + 32 * i] = keys.of[i] < 0 ? 0 : fv_key_scale(&p->sums.keys, keys.of[i]);
}

/* What the warp carries from sweep to sweep. */
struct order_counts {
    uint32_t tiles, sweeps, rows;
    int32_t row_tiles; /* of the last sweep */
};

enum sweep_kind { FIRST_ROW, AFTER_ROW, MENDING, AFTER_MENDING };
enum { MEND_FIRST = FV_SAME_BLOCK };

/* Orders a block's tiles, and returns the next block. The first reads take long, so they do not wait to hear
 * whether the row before is swept again. If it is, this orders nothing and returns MEND_FIRST. */
template <bool REPEATABLE>
FV_DEVICE int32_t order_sweep(const backward_params *p, backward_shared *sh, order_counts *counts,
                              int32_t index, sweep_kind kind, int32_t other) {
    bool mending = kind == MENDING;
    /* A row is much like the one before. */
    bool paced = !mending && p->laps && index < p->pace.last && counts->row_tiles >= p->pace.least;
    bool exists = index != FV_NO_BLOCK;
    int32_t length = p->list_lengths && exists ? p->list_lengths[index] : NOT_LISTED;
    fv_head_block band = exists ? band_at(p, index, 0) : fv_head_block{};
    fv_row_slots slots = fv_slots_of(&p->a.in, band.token);
    bool listed = length != NOT_LISTED;
    if (listed) slots.end = length;
    if (!band.count) slots = {}; /* or the partner of an odd last token */
    int32_t count = tiles_for(slots.end), nth = 0, next = FV_SAME_BLOCK;
    timetable_entry entry = look_up(&p->pace, index & -p->cluster, count);
    /* An order says whether it is the row's last, so a tile is held until the next is found. */
    tile_keys held = {FV_DEAD, FV_DEAD};
    int32_t held_tile = 0;
    /* The last order's wait for its time comes late, or it would hold up the next one's reads. */
    auto let_start = [&] {
        /* With adders, an order comes later, and a wait that L2 does not need costs more. */
        float slack = sh->order[counts->tiles % 2].slack;
        if (paced) keep_pace(&p->pace, entry, nth - 1, REPEATABLE ? slack * fmaxf(slack, 1) : slack);
        fv_arrive(&sh->order[(counts->tiles - 1) % 2].ready);
        if (entry.weight != TILE_STEPS && fv_lane() == 0) count_steps(&p->pace, entry.weight - TILE_STEPS);
    };
#pragma unroll 1
    for (int32_t n = entry.first_tile; n <= entry.first_tile + count; n++) {
        bool wrapped = n >= count, last = n == entry.first_tile + count;
        int32_t tile = wrapped ? n - count : n;
        tile_keys keys = held;
        if (!last) keys = read_tile(p, fv_uniform(index), slots, listed, tile);
        if (!last && !any_live(keys)) continue;
        if (last || any_live(held)) {
            if (nth) {
                let_start();
            } else if (kind == AFTER_ROW || kind == AFTER_MENDING) {
                if (must_mend(p, sh, counts->sweeps++, kind == AFTER_MENDING)) return MEND_FIRST;
                if (index == FV_NO_BLOCK) return FV_NO_BLOCK;
            }
            if (last) next = mending ? other : draw_block(p, sh, counts->rows++);
            write_order<REPEATABLE>(p, sh, counts->tiles++, held, listed, mending, next, entry.lap + wrapped,
                                    nth++, held_tile);
        }
        held = keys, held_tile = tile;
    }
    let_start();
    if (fv_lane() == 0)
        count_steps(&p->pace, (mending ? 0 : TILE_STEPS * p->pace.tiles) - entry.weight * nth);
    counts->row_tiles = nth;
    return next;
}

template <bool REPEATABLE>
FV_DEVICE void run_orders(const backward_params *p, backward_shared *sh) {
    order_counts counts = {0, 0, 0, p->pace.least};
    sweep_kind kind = FIRST_ROW;
    /* `other` is the row before, or while that is mended the row after. */
    for (int32_t index = (int32_t)blockIdx.x, other = 0;;) {
        index = fv_uniform(index);
        int32_t next = order_sweep<REPEATABLE>(p, sh, &counts, index, kind, other);
        if (next != MEND_FIRST && index == FV_NO_BLOCK) break;
        kind = next == MEND_FIRST ? MENDING : kind == MENDING ? AFTER_MENDING : AFTER_ROW;
        if (next == MEND_FIRST) next = other;
        other = index, index = next;
    }
    if (p->laps) request_prefetch(&sh->order[counts.tiles % 2], NO_MORE_LAPS);
}
