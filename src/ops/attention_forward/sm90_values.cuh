/* The warpgroups that sum out, and write it. See sm90.cu. */
#pragma once

#include "ops/attention_forward/sm90_state.cuh"

FV_DEVICE void scale_rows(float (&out)[2][64], float2 factors) {
#pragma unroll
    for (int e = 0; e < 128; e++) out[e / 64][e % 64] *= e / 2 % 2 ? factors.y : factors.x;
}

/* A value warpgroup has 128 columns in each half of a tile, from this panel on. */
FV_DEVICE int value_panel(int group, int half) { return 4 * half + 2 * group; }

/* Only the parts that an instance sends. */
template <int D>
FV_DEVICE void release_half(forward_shared *sh, uint32_t stage, int half) {
#pragma unroll
    for (int part = half * PARTS / 2; part < (half + 1) * PARTS / 2; part++)
        if (fv_part_panel<PARTS, D / FV_PANEL_COLUMNS>(part) < D / FV_PANEL_COLUMNS)
            fv_pipe_release(&sh->stage[stage].part[part]);
}

/* A warpgroup puts its columns of out in the place of the values that they came from. Bulk stores take them
 * from there, and do not queue behind the next row's gathers. Frees the stage. */
template <int TYPE, int D, int HALVES>
FV_DEVICE void write_out(const forward_params *p, forward_shared *sh, uint32_t stage, int group,
                         fv_head_block block, const float (&out)[2][64]) {
    int band = fv_uniform(fv_warp_in_group());
    uint32_t tile = fv_shared_address(sh->kv[stage]);
    fv_barrier_sync(VALUE_BARRIERS + group, FV_WARPGROUP);
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
        uint32_t panels = tile + value_panel(group, h) * FV_PANEL_BYTES;
#pragma unroll
        for (int i = 0; i < 2; i++)
            fv_store_fragment<false>(panels + i * FV_PANEL_BYTES + fv_fragment_offset<false>(band),
                                     fv_round_fragment<TYPE>(out[h] + 32 * i));
        fv_fence_async_shared();
        __syncwarp();
        if (fv_elect()) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                fv_stack_store(&p->out_map,
                               {block.token, block.first + BAND_ROWS * band,
                                (value_panel(group, h) + i) * FV_PANEL_ROW_BYTES},
                               panels + i * FV_PANEL_BYTES + BAND_ROWS * band * FV_PANEL_ROW_BYTES,
                               fv_cache_policy(true));
        }
        fv_bulk_commit();
    }
    fv_bulk_wait_read<HALVES - 1>();
    __syncwarp();
    release_half<D>(sh, stage, 0);
    fv_bulk_wait_read<0>();
    __syncwarp();
    release_half<D>(sh, stage, 1);
}

/* Returns the thread block's number of tiles. */
template <int TYPE, int D, int COLUMNS>
FV_DEVICE uint32_t run_values(const forward_params *p, forward_shared *sh, int group) {
    constexpr int HALVES = D > FV_VALUE_DIM / 2 && COLUMNS != FV_SWAPPED ? 2 : 1;
    uint32_t tiles = 0, quad = fv_kept(threadIdx.x % FV_WARPGROUP / 4);
    for (int32_t index = (int32_t)blockIdx.x, next; index != FV_NO_BLOCK; index = next) {
        float out[2][64] = {};
        float2 finish = make_float2(0, 0);
        do {
            uint32_t stage = tiles % STAGES, use = tiles / STAGES, tile = fv_shared_address(sh->kv[stage]);
            await_p(sh, tiles++);
            float2 rescale = sh->rescale[stage][quad];
            next = sh->stage[stage].note[use % 2].next;
            if (__any_sync(~0u, rescale.x != 1.0f || rescale.y != 1.0f)) scale_rows(out, rescale);

            fv_wgmma_pin(out[0]);
            fv_wgmma_pin(out[1]);
            fv_wgmma_fence();
#pragma unroll
            for (int h = 0; h < 2; h++) {
#pragma unroll
                for (int k = 0; k < (h < HALVES ? 4 : 0); k++)
                    fv_wgmma<TYPE, 128, false, true>(
                        out[h], fv_descriptor_advance(fv_descriptor(tile), P_OFFSET + 32 * k),
                        fv_key_step(tile, value_panel(group, h), k), true);
                fv_wgmma_commit();
            }
            next = fv_uniform(next);
            if (next != FV_SAME_BLOCK) finish = sh->finish[stage][quad];
            fv_wgmma_wait<1>();
            if (next == FV_SAME_BLOCK) release_half<D>(sh, stage, 0);
            fv_wgmma_wait<0>();
            if (next == FV_SAME_BLOCK) release_half<D>(sh, stage, 1);
            fv_wgmma_pin(out[0]);
            fv_wgmma_pin(out[1]);
        } while (next == FV_SAME_BLOCK);

        scale_rows(out, finish);
        write_out<TYPE, D, HALVES>(p, sh, (tiles - 1) % STAGES, group, block_at(&p->a, index), out);
    }
    return tiles;
}
