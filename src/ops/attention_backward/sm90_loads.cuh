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

/* For one thread. Heads that the block lacks become zeros. Bulk copies leave the memory queue to the other
 * warps: plain loads from device memory would hold it up for thousands of cycles. So would asking L2 for all
 * of this ahead. */
FV_DEVICE void load_panel(const fv_heads_map *map, fv_head_block start, int column, const char *to,
                          fv_pipe *pipe, bool once) {
    fv_stack_load(fv_shared_address(to), map, {start.token, start.first, 2 * column},
                  fv_shared_address(&pipe->full), fv_cache_policy(once));
}

/* A part of q and dout, once the key warps have left it in the sweep before. */
template <int D, bool NARROW>
FV_DEVICE void send_heads(const backward_params *p, backward_shared *sh, int32_t index, int part,
                          uint32_t sweeps, bool mending) {
    fv_pipe *pipe = &sh->heads[part];
    fv_pipe_reserve(pipe, sweeps);
    if (!mending && FV_THREAD == 0) {
        int first = head_part_start(part), end = min(head_part_start(part + 1), D / FV_PANEL_COLUMNS);
        fv_mbarrier_arrive_expect(fv_shared_address(&pipe->full),
                                  (end + min(end, (int)FV_VALUE_PANELS) - 2 * first) * FV_PANEL_BYTES);
        fv_head_block start = band_start(p, index, 0);
#pragma unroll 1
        for (int panel = first; panel < end; panel++) {
            int column = panel_start<NARROW>(p, panel);
            if (panel < FV_VALUE_PANELS)
                load_panel(&p->dout_map, start, column, sh->dout + panel * FV_PANEL_BYTES, pipe, true);
            load_panel(&p->q_map, start, column, sh->q + panel * FV_PANEL_BYTES, pipe, true);
        }
    }
    __syncwarp();
}

/* Half of out's columns, into a part of the tile. */
FV_DEVICE void send_out(const backward_params *p, backward_shared *sh, int32_t index, int half, int part,
                        uint32_t use, bool once) {
    fv_pipe *pipe = &sh->part[part];
    fv_pipe_reserve(pipe, use);
    fv_arrive(&pipe->full);
    if (FV_THREAD == 0) {
        fv_mbarrier_arrive_expect(fv_shared_address(&pipe->full), PART_PANELS * FV_PANEL_BYTES);
        fv_head_block start = band_start(p, index, 0);
#pragma unroll 1
        for (int n = 0; n < PART_PANELS; n++)
            load_panel(&p->out_map, start, (half * PART_PANELS + n) * FV_PANEL_COLUMNS,
                       sh->kv + (part * PART_PANELS + n) * FV_PANEL_BYTES, pipe, once);
    }
    __syncwarp();
}

/* Between rows, copies start in the order in which their buffers come free. The first part takes both halves
 * of the next row's out, so `use` keeps the right parity for it. */
template <int D, bool NARROW>
FV_DEVICE void run_loads(const backward_params *p, backward_shared *sh) {
    uint32_t tiles = 0, sweeps = 0;
    for (int32_t index = (int32_t)blockIdx.x, next; index != FV_NO_BLOCK; index = next) {
        for (bool mending = false;; mending = true) {
#pragma unroll 1
            for (int part = 0; part < HEAD_PARTS; part++) {
                if (part < PARTS && !mending) send_out(p, sh, index, part, 0, tiles + sweeps + part, false);
                send_heads<D, NARROW>(p, sh, index, part, sweeps, mending);
            }
            do {
                tile_order *order = &sh->order[tiles % 2];
                fv_pipe_await(&order->pipe, tiles / 2);
                next = fv_uniform(order->next);
                send_keys<0, D, NARROW>(p, sh, order, tiles + sweeps);
                send_keys<1, D, NARROW>(p, sh, order, tiles + sweeps);
                tiles++;
            } while (next == FV_SAME_BLOCK);
            /* A second sweep is rare, so out does not wait to hear of one. */
#pragma unroll 1
            for (int part = 0; part < PARTS; part++) send_out(p, sh, index, part, part, tiles + sweeps, true);
            if (!must_mend(p, sh, sweeps++, mending)) break;
        }
    }
    fv_pipe_drain();
}
