/* The backward's pass by key:  dkv^T += q^T ds + (dout - residual * q)^T p,  added into the float32 sums.
 *
 * A task is a slice of 256 columns of one item, or the narrow slice past column 511. Its four operands are q
 * and dout of each block of the pair, and they meet that block's ds and p. The product is transposed so that
 * a warp holds 128 contiguous bytes of each key's sums, which is what the path to L2 moves best.
 *
 * Warps     0-3   draw tasks; load each operand, and then tiles of 64 entries' ds and p
 *           4-11  keep 32 columns of every operand in registers; multiply and add. One warpgroup multiplies
 *                 while the other adds. In the narrow slice they take tiles in turn
 * Shared    a ring of stages, each four panels: an operand's columns, or a tile's partner for each operand
 *
 * The adds keep the multiprocessor's memory queue full, so every trip through it takes hundreds of cycles.
 * The loops are arranged to wait for as few as they can. */
#pragma once

#include "gpu/tile/fragment.cuh"
#include "ops/attention_backward/sm90_key_feed.cuh"

FV_DEVICE void add_to_key(char *sums, uint32_t row_bytes, int32_t key, const float (&v)[4], bool live) {
    fv_add4((float *)(sums + (uint64_t)(uint32_t)key * row_bytes), v[0], v[1], v[2], v[3], live);
}

/* Adds a warp's 32 columns for the groups of 16 keys whose bit in `mine` is set. Only a task's last tile can
 * be short, and tests of each key hold the adds up.
 *
 * In the accumulator, one key's columns lie in every fourth lane. An add from there keeps shared memory's
 * data path, which the tensor cores need too, twice as long as a shuffle into neighbouring lanes and an add
 * together. */
FV_DEVICE void add_tile(char *sums, uint32_t row_bytes, int source, const float (&d)[2][32],
                        const int4 (&keys)[4], uint32_t mine, bool last) {
#pragma unroll
    for (int g = 0; g < 4; g++) {
        if (!(mine >> g & 1)) continue;
        float v[4][4];
        int32_t key[4];
#pragma unroll
        for (int e = 0; e < 4; e++) {
            key[e] = g == 0 ? keys[e].x : g == 1 ? keys[e].y : g == 2 ? keys[e].z : keys[e].w;
#pragma unroll
            for (int c = 0; c < 4; c++)
                v[e][c] = __shfl_sync(~0u, d[c / 2][8 * g + e / 2 * 4 + e % 2 + c % 2 * 2], source);
        }
        if (last) {
#pragma unroll
            for (int e = 0; e < 4; e++) add_to_key(sums, row_bytes, key[e], v[e], key[e] >= 0);
        } else {
#pragma unroll
            for (int e = 0; e < 4; e++) add_to_key(sums, row_bytes, key[e], v[e], true);
        }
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
    return {{fv_load_fragment<true>(panel + fv_fragment_offset<true>(strip % 2 * 2)),
             fv_load_fragment<true>(panel + fv_fragment_offset<true>(strip % 2 * 2 + 1))}};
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
                          key_item task, int32_t first) {
    fv_wgmma_pin(d[0]);
    fv_wgmma_pin(d[1]);
#pragma unroll
    for (int b = 0; b < 2; b++) {
        if (!has_entries(task, b, first, FV_TILE_ROWS)) continue;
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
        key_item task = uniform_task(state->task[at.stage]);
        if (task.count == 0) return;
        bool narrow = D > FV_VALUE_DIM && task.column == FV_VALUE_DIM;
        int strip = narrow ? warp % 2 : warp;

        operand_strip operands[OPERANDS] = {};
#pragma unroll
        for (int b = 0; b < 2; b++)
            if (has_entries(task, b, 0, task.count))
                load_operands<TYPE>(operands + 2 * b, sh, state, &at, strip, narrow);

        char *sums = (char *)(p->sums.dkv + task.column + 32 * strip + fv_lane() % 8 * 4);
        uint32_t quad_lane = fv_kept(fv_lane() / 8), source = fv_kept(fv_lane() % 8 * 4 + fv_lane() / 8);
        fv_pipe_await(&state->pipe[at.stage], at.use);
        for (int32_t first = 0; first < task.count; first += FV_TILE_ROWS) {
            bool last = first + FV_TILE_ROWS >= task.count;
            if (narrow && first / FV_TILE_ROWS % 2 != warp / 4) {
                leave_stage(state, &at);
                if (!last) fv_pipe_await(&state->pipe[at.stage], at.use);
                continue;
            }
            float d[2][32] = {};
            start_tile<TYPE>(d, operands, fv_shared_address(sh->stage[at.stage]), task, first);
            int4 keys[4];
#pragma unroll
            for (int j = 0; j < 4; j++)
                keys[j] = *(const int4 *)&state->extra[at.stage][32 * (j / 2) + 8 * quad_lane + 4 * (j % 2)];
            /* Now, since later it would queue behind the adds. */
            ring_place next = at;
            ring_advance(&next);
            if (!last) fv_pipe_await(&state->pipe[next.stage], next.use);
            fv_wgmma_wait<0>();
            fv_wgmma_pin(d[0]);
            fv_wgmma_pin(d[1]);
            leave_stage(state, &at);
            add_tile(sums, p->sum_row_bytes, (int)source, d, keys, narrow ? 5u << warp / 2 % 2 : 15u, last);
        }
    }
}
