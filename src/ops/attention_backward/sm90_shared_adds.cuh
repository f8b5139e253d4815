/* Adds a tile that partners share. See sm90_keys.cuh.
 *
 * Of each panel, a partner sends one strip to the other, and adds what it gets to the strip of its own rank.
 * That halves the adds, so they need not be of whole lines, and lanes trade nothing.
 *
 * A key thread's n-th strip goes, in bfloat16, to slot n % 2 of the partner's same thread. It is sent once
 * strip n - 1 has come, and the partner sent that after it had read the slot. So nothing frees a slot. */
#pragma once

#include "ops/attention_backward/sm90_strips.cuh"

enum { SLOT_BYTES = FV_PANEL_BYTES / 2, HALF_SLOT_BYTES = SLOT_BYTES / 2 };

/* `after` is any number that the strip must wait for. Nothing else keeps it behind a read that is under way.
 */
FV_DEVICE void send_strip(backward_shared *sh, const key_lane &lane, int partner, uint32_t n,
                          const float (&d)[16], uint32_t after) {
    uint32_t zero = after & lane.chunk & 1, barrier = fv_shared_address(&sh->traded[n % 2]),
             slot = fv_shared_address(sh->strips) + n % 2 * SLOT_BYTES + (lane.chunk | zero);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        auto pair = [&](int i) { return fv_pack<FV_BFLOAT16>(d[8 * half + 2 * i], d[8 * half + 2 * i + 1]); };
        fv_cluster_send_chunk(partner, slot + half * HALF_SLOT_BYTES,
                              make_uint4(pair(0), pair(1), pair(2), pair(3)), barrier);
    }
    if (lane.chunk == 0) fv_mbarrier_arrive_expect(barrier, SLOT_BYTES);
}

struct traded_strip {
    uint4 half[2];
};

FV_DEVICE traded_strip receive_strip(backward_shared *sh, const key_lane &lane, uint32_t n) {
    fv_mbarrier_wait(fv_shared_address(&sh->traded[n % 2]), n / 2 % 2);
    const char *slot = sh->strips + n % 2 * SLOT_BYTES + lane.chunk;
    return {*(const uint4 *)slot, *(const uint4 *)(slot + HALF_SLOT_BYTES)};
}

FV_DEVICE void add_traded(float (&d)[16], const traded_strip &strip) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint4 &x = strip.half[half];
        const uint32_t pairs[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 pair = fv_unpack<FV_BFLOAT16>(pairs[i]);
            d[8 * half + 2 * i] += pair.x, d[8 * half + 2 * i + 1] += pair.y;
        }
    }
}

/* To the places that add_float_strip would. */
template <bool NARROW>
FV_DEVICE void add_half_lines(const backward_params *p, float *const (&rows)[2], int panel, int side,
                              const float (&d)[16]) {
#pragma unroll
    for (int n = 0; n < 4; n++) {
        const float *x = d + n % 2 * 8 + n / 2 * 2;
        int column = n % 2 * STRIP_COLUMNS / 2;
        fv_add4(rows[n / 2] + panel_start<NARROW>(p, panel) + column, x[0], x[1], x[4], x[5],
                panel_has<NARROW>(p, panel, side * STRIP_COLUMNS + column));
    }
    __syncwarp();
}

/* `earlier` counts the shared tiles before this one. */
template <int TYPE, int D, bool NARROW>
FV_DEVICE void add_shared_tile(const backward_params *params, backward_shared *sh, tile_order *order,
                               const key_lane &lane, uint32_t earlier, const key_weights &weights,
                               float (&dq)[PART_PANELS * 32]) {
    constexpr int PANELS = D / FV_PANEL_COLUMNS;
    /* Taken anew, or every product's descriptor would be worked out ahead and spilled. */
    int rank = fv_uniform((int)(blockIdx.x % 2)), partner = 1 - rank;
    uint32_t trades = earlier * PANELS;
    auto start = [&](float(&d)[16], int panel, int side) {
        if (panel < PANELS) start_strip<TYPE>(d, 2 * panel + side, weights, panel < FV_VALUE_PANELS);
    };
    float own[16], other[16], *rows[2];
    start(other, 0, partner);
    start(own, 0, rank);
#pragma unroll
    for (int i = 0; i < 2; i++)
        rows[i] = row_of_sums<D, NARROW>(
            params, params->sums.keys.rows + (rank * STRIP_COLUMNS + lane.chunk / FV_CHUNK_BYTES % 4 * 4),
            order->keys[first_key_of(lane) + 8 * i]);
    fv_pipe_release(&order->pipe);
    fv_wgmma_wait<1>();
    fv_wgmma_pin(other);
    send_strip(sh, lane, partner, trades, other, 0);
    start(other, 1, partner);
    /* The first panel is traded and added while dq's product runs. */
    start_second_dq<TYPE, false>(dq);
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++, trades++) {
        if (panel > 0) start(own, panel, rank);
        traded_strip traded = receive_strip(sh, lane, trades);
        if (panel > 0)
            fv_wgmma_wait<0>();
        else
            fv_wgmma_wait<1>();
        fv_wgmma_pin(own);
        fv_wgmma_pin(other);
        add_traded(own, traded);
        if (panel + 1 < PANELS)
            send_strip(sh, lane, partner, trades + 1, other, traded.half[0].x & traded.half[1].x);
        if (panel > 0) start(other, panel + 2, partner);
        add_half_lines<NARROW>(params, rows, panel, rank, own);
        if (panel == 0) {
            start(other, panel + 2, partner);
            fv_wgmma_wait<1>();
            leave_tile(dq, sh);
        }
        end_strip<D, PANELS>(params, sh, lane, panel);
    }
}
