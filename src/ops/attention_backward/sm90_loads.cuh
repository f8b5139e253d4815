/* The two warps that fill the backward's shared memory. See sm90.cu. */
#pragma once

#include "ops/attention_backward/sm90_columns.cuh"

enum { OWN_ROWS = 8 };

/* Thread t copies chunk t % 8 of each panel, for the 8 rows from t / 8 * 8 on. */
struct own_rows {
    const char *matrix; /* from the thread's chunk on */
    uint32_t row_bytes, live;
    uint32_t row[OWN_ROWS];
};

template <int FIRST, int END, bool NARROW>
FV_DEVICE void copy_rows(const backward_params *p, const char *panels, const own_rows &rows,
                         uint32_t thread) {
    uint32_t target = fv_shared_address(panels) + fv_swizzle((int)(thread & ~7u), (int)(thread % 8));
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
        const char *from = rows.matrix + (uint64_t)rows.row[i] * rows.row_bytes;
#pragma unroll
        for (int panel = FIRST; panel < END; panel++)
            fv_copy_async((target ^ i * FV_CHUNK_BYTES) + i * FV_PANEL_ROW_BYTES + panel * FV_PANEL_BYTES,
                          from + 2 * panel_start<NARROW>(p, panel),
                          rows.live >> i & panel_has<NARROW>(p, panel, (int)(thread % 8) * 8));
    }
}

FV_DEVICE own_rows key_rows(const fv_attention_inputs *in, const tile_order *order, uint32_t thread) {
    own_rows rows;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i += 4) {
        uint4 keys = *(const uint4 *)&order->keys[(thread & ~7u) + i];
        rows.row[i] = keys.x, rows.row[i + 1] = keys.y, rows.row[i + 2] = keys.z, rows.row[i + 3] = keys.w;
    }
    rows.live = ((const uint8_t *)&order->live)[thread / 8];
    fv_pool pool = fv_pool_of(in, order->last_key);
    rows.matrix = pool.data + thread % 8 * FV_CHUNK_BYTES, rows.row_bytes = pool.row_bytes;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) rows.row[i] = max((int32_t)rows.row[i] - pool.first, 0);
    return rows;
}

/* The rows are found anew for each part, since there are no registers to keep their addresses. */
template <int PART, int D, bool NARROW>
FV_DEVICE void send_keys(const backward_params *p, backward_shared *sh, const tile_order *order,
                         uint32_t use) {
    uint32_t thread = fv_kept(threadIdx.x);
    own_rows rows = key_rows(&p->a.in, order, thread);
    fv_pipe_reserve(&sh->part[PART], use);
    copy_rows<PART * PART_PANELS, PART ? D / FV_PANEL_COLUMNS : PART_PANELS, NARROW>(p, sh->kv, rows, thread);
    fv_pipe_send(&sh->part[PART]);
    /* Passes on what this thread has seen of the order. */
    if (thread == 0) fv_arrive(&sh->part[PART].full);
}

/* For one thread. Heads that the block lacks become zeros. Bulk copies leave the memory queue to the warps
 * that end the last row and start the next. */
template <bool NARROW = false>
FV_DEVICE void load_heads(const backward_params *p, const fv_heads_map *map, int32_t index, char *to,
                          int first, int end, fv_pipe *pipe) {
    fv_head_block start = band_start(p, index, 0);
#pragma unroll 1
    for (int panel = first; panel < end; panel++)
        fv_stack_load(fv_shared_address(to) + panel * FV_PANEL_BYTES, map,
                      {start.token, start.first, 2 * panel_start<NARROW>(p, panel)},
                      fv_shared_address(&pipe->full), fv_cache_policy(true));
}

template <int PART, int D, bool NARROW>
FV_DEVICE void send_q_and_dout(const backward_params *p, backward_shared *sh, int32_t index) {
    if (FV_THREAD == 0) {
        if (PART == 0)
            fv_mbarrier_arrive_expect(fv_shared_address(&sh->heads.full),
                                      FV_TILE_ROWS * (D + FV_VALUE_DIM) * 2);
        int first = PART * PART_PANELS, end = first + PART_PANELS;
        load_heads(p, &p->dout_map, index, sh->dout, first, end, &sh->heads);
        load_heads<NARROW>(p, &p->q_map, index, sh->q, first, PART ? D / FV_PANEL_COLUMNS : end, &sh->heads);
    }
    __syncwarp();
}

FV_DEVICE void send_out(const backward_params *p, backward_shared *sh, int32_t index, uint32_t use) {
#pragma unroll 1
    for (int part = 0; part < PARTS; part++) {
        fv_pipe *pipe = &sh->part[part];
        fv_pipe_reserve(pipe, use);
        fv_arrive(&pipe->full);
        if (FV_THREAD == 0) {
            fv_mbarrier_arrive_expect(fv_shared_address(&pipe->full), PART_PANELS * FV_PANEL_BYTES);
            load_heads(p, &p->out_map, index, sh->kv, part * PART_PANELS, (part + 1) * PART_PANELS, pipe);
        }
        __syncwarp();
    }
}

/* Asks L2 for what ends one row and starts the next. */
FV_DEVICE void prefetch_rows(const backward_params *p, int32_t index, int32_t next) {
#pragma unroll 1
    for (int n = 0; n < (next == FV_NO_BLOCK ? 1 : 4); n++) {
        const fv_tensor *t = n < 2 ? &p->a.out : n == 2 ? &p->a.dout : &p->a.in.q;
        uint32_t thread = fv_kept(threadIdx.x);
        fv_prefetch_heads(t, band_at(p, n ? next : index, (int)(thread / BAND_ROWS)),
                          (int)(thread % BAND_ROWS));
    }
}

template <int D, bool NARROW>
FV_DEVICE void run_loads(const backward_params *p, backward_shared *sh) {
    uint32_t tiles = 0, sweeps = 0;
    for (int32_t index = (int32_t)blockIdx.x, next; index != FV_NO_BLOCK; index = next) {
        for (bool mending = false;; mending = true) {
            fv_mbarrier_wait(fv_shared_address(&sh->first_part_read), ~sweeps & 1);
            if (!mending) send_q_and_dout<0, D, NARROW>(p, sh, index);
            bool begun = false;
            do {
                tile_order *order = &sh->order[tiles % 2];
                fv_pipe_await(&order->pipe, tiles / 2);
                next = fv_uniform(order->next);
                send_keys<0, D, NARROW>(p, sh, order, tiles + sweeps);
                if (!begun) {
                    /* The key warps free these after every sweep, just before the tile's second part. */
                    fv_pipe_reserve(&sh->heads, sweeps);
                    if (!mending) send_q_and_dout<1, D, NARROW>(p, sh, index);
                }
                send_keys<1, D, NARROW>(p, sh, order, tiles + sweeps);
                tiles++, begun = true;
            } while (next == FV_SAME_BLOCK);
            if (!mending) prefetch_rows(p, index, next);
            /* A second sweep is rare, so out does not wait to hear of one. */
            send_out(p, sh, index, tiles + sweeps);
            if (!must_mend(p, sh, sweeps++, mending)) break;
        }
    }
    fv_pipe_drain();
}
