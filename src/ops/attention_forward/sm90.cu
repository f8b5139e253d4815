/* Sparse attention forward on Hopper. A thread block stays on its multiprocessor and draws head blocks.
 *
 * Warps     0-3    load q and tiles of 64 keys (key_feed.cuh)
 *           4-7    scores and online softmax, with most of q in registers
 *           8-15   out += p * v, 256 columns for each warpgroup; they write a row while the next one starts
 * Shared    q        72 KiB
 *           kv[2]   144 KiB  p replaces a tile's ninth panel, which only the scores need
 *           staging   8 KiB
 * Barriers  feed.heads, feed.half[s]  0-3 -> 4-7; freed by 4-7 and by 8-15
 *           p_full[s]                 4-7 -> 8-15: p and the row factors are written
 * Numerics  float32 sums in a fixed order, so a row's bits depend on that row alone. */
#include <float.h>

#include "gpu/ptx/math.cuh"
#include "gpu/tile/fragment.cuh"
#include "gpu/tile/key_feed.cuh"
#include "rules/softmax.h"

#ifndef QREG
#define QREG 4
#endif
#ifndef PREG
#define PREG 56
#endif
enum {
    THREADS = 4 * FV_WARPGROUP,
    STAGES = 2,
    /* Shared memory's bandwidth would bind before the tensor cores if they read all of q for every tile. */
    Q_PANELS_IN_REGISTERS = QREG,
    P_OFFSET = FV_VALUE_PANELS * FV_PANEL_BYTES,
    SCORE_BARRIER = FV_TICKET_BARRIER + 1
};

/* A row keeps its old maximum until a score passes it by this many powers of two. Then out is seldom
 * rescaled, and p still fits float16. */
#define MAX_SLACK 8.0f

struct forward_shared {
    char q[FV_KEY_TILE_BYTES];
    char kv[STAGES][FV_KEY_TILE_BYTES];
    char staging[8][FV_STAGING_BYTES];
    float rescale[STAGES][FV_TILE_ROWS]; /* for out, before this tile is added */
    float finish[STAGES][FV_TILE_ROWS];  /* for out, after a row's last tile */
    fv_key_feed<STAGES> feed;
    uint64_t p_full[STAGES];
};
static_assert(sizeof(forward_shared) <= 227 * 1024, "more shared memory than Hopper has");

struct forward_params {
    fv_attention_forward_args a;
    fv_block_queue queue;
};

struct softmax_row {
    float max, sum; /* max is in powers of two; sum covers this thread's columns */
};

template <int TYPE, int FIRST, int END>
FV_DEVICE void start_scores(float (&s)[32], const fv_fragment (&q)[Q_PANELS_IN_REGISTERS], uint32_t smem_q,
                            uint32_t tile) {
    constexpr int SPLIT = Q_PANELS_IN_REGISTERS < FIRST ? FIRST
                          : Q_PANELS_IN_REGISTERS < END ? Q_PANELS_IN_REGISTERS
                                                        : END;
#pragma unroll
    for (int k = 4 * FIRST; k < 4 * SPLIT; k++)
        fv_wgmma_from_registers<TYPE, 64, false>(
            s, q[k / 4].step[k % 4],
            fv_descriptor_advance(fv_descriptor(tile), k / 4 * FV_PANEL_BYTES + k % 4 * 32), k > 0);
    fv_start_scores<TYPE, SPLIT, END>(s, smem_q, tile);
}

/* Turns row i of the scores into p. Returns the factor for what has been summed so far. */
FV_DEVICE float softmax_step(float (&s)[32], int i, softmax_row *row) {
    float even = s[2 * i], odd = s[2 * i + 1];
#pragma unroll
    for (int j = 1; j < 8; j++) even = fmaxf(even, s[4 * j + 2 * i]), odd = fmaxf(odd, s[4 * j + 2 * i + 1]);
    float top = fv_quad_max(fmaxf(even, odd));
    float max = top > row->max + MAX_SLACK ? top : row->max;
    float rescale = fv_exp2(row->max - max);
#pragma unroll
    for (int j = 0; j < 16; j++) s[j / 2 * 4 + 2 * i + j % 2] = fv_exp2(s[j / 2 * 4 + 2 * i + j % 2] - max);
    row->max = max;
    return rescale;
}

FV_DEVICE void add_to_sum(const float (&p)[32], int i, float rescale, softmax_row *row) {
    row->sum *= rescale;
#pragma unroll
    for (int j = 0; j < 8; j++) row->sum += p[4 * j + 2 * i] + p[4 * j + 2 * i + 1];
}

/* Writes row i's lse, and returns the factor that finishes its out. */
FV_DEVICE float finish_row(const fv_attention_forward_args *a, fv_head_block block, int i, softmax_row row,
                           float sink) {
    float sum = fv_quad_sum(row.sum), lse = (row.max + log2f(sum)) * FV_LN_2;
    if (fv_lane() % 4 == 0 && fv_fragment_row(i) < block.count)
        ((float *)a->lse.data)[block.token * a->lse.stride[0] + block.first + fv_fragment_row(i)] = lse;
    return fv_output_factor(sum, lse, sink);
}

template <int TYPE, int D>
FV_DEVICE void run_scores(const fv_attention_forward_args *a, forward_shared *sh) {
    uint32_t smem_q = fv_shared_address(sh->q), tiles = 0;
    int32_t index = (int32_t)blockIdx.x;
    for (uint32_t blocks = 0; index != FV_NO_BLOCK; blocks++) {
        fv_head_block block = fv_head_block_at(index, (int)a->in.q.shape[1]);
        softmax_row rows[2] = {{-FLT_MAX, 0}, {-FLT_MAX, 0}};
        float sinks[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            sinks[i] = fv_load_float_or(&a->in.sink, block.first + min(fv_fragment_row(i), block.count - 1),
                                        -INFINITY);

        fv_fragment q[Q_PANELS_IN_REGISTERS];
        fv_pipe_await(&sh->feed.heads, blocks);
#pragma unroll
        for (int p = 0; p < Q_PANELS_IN_REGISTERS; p++)
            q[p] = fv_load_fragment<false>(smem_q + p * FV_PANEL_BYTES, fv_warp_in_group());

        do {
            uint32_t stage = tiles % STAGES, use = tiles / STAGES, tile = fv_shared_address(sh->kv[stage]);
            tiles++;
            float s[32];
            fv_pipe_await(&sh->feed.half[stage][0], use);
            fv_wgmma_fence();
            start_scores<TYPE, 0, FV_HALF_PANELS>(s, q, smem_q, tile);
            fv_wgmma_commit();
            fv_pipe_await(&sh->feed.half[stage][1], use);
            fv_wgmma_fence();
            start_scores<TYPE, FV_HALF_PANELS, D / FV_PANEL_COLUMNS>(s, q, smem_q, tile);
            fv_wgmma_commit();
            fv_tile_note note = fv_read_note(&sh->feed.note[stage]);
            index = note.next;
            fv_wgmma_wait<0>();
            fv_wgmma_pin(s);
            if (index != FV_SAME_BLOCK) fv_pipe_release(&sh->feed.heads);
            /* Every warp has read the panel that p will replace. */
            if constexpr (D > FV_VALUE_DIM) fv_barrier_sync(SCORE_BARRIER, FV_WARPGROUP);

#pragma unroll
            for (int e = 0; e < 32; e++) s[e] = __fmul_rn(s[e], a->in.scale * FV_LOG2_E);
            fv_mask_columns(s, note.live, -INFINITY);
            const float rescale[2] = {softmax_step(s, 0, &rows[0]), softmax_step(s, 1, &rows[1])};
            fv_store_fragment<false>(tile + P_OFFSET, fv_warp_in_group(), fv_round_fragment<TYPE>(s));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                add_to_sum(s, i, rescale[i], &rows[i]);
                if (fv_lane() % 4 == 0) sh->rescale[stage][fv_fragment_row(i)] = rescale[i];
            }
            if (index != FV_SAME_BLOCK) {
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    float factor = finish_row(a, block, i, rows[i], sinks[i]);
                    if (fv_lane() % 4 == 0) sh->finish[stage][fv_fragment_row(i)] = factor;
                }
            }
            fv_fence_async_shared();
            fv_warp_arrive(&sh->p_full[stage]);
        } while (index == FV_SAME_BLOCK);
    }
}

FV_DEVICE void scale_rows(float (&out)[2][64], float first, float second) {
#pragma unroll
    for (int e = 0; e < 128; e++) out[e / 64][e % 64] *= e / 2 % 2 ? second : first;
}

template <int TYPE>
FV_DEVICE void run_values(const fv_attention_forward_args *a, forward_shared *sh, int group) {
    uint32_t tiles = 0;
    for (int32_t index = (int32_t)blockIdx.x, next; index != FV_NO_BLOCK; index = next) {
        float out[2][64], finish[2];
        fv_fill(out[0], 0);
        fv_fill(out[1], 0);
        do {
            uint32_t stage = tiles % STAGES, tile = fv_shared_address(sh->kv[stage]);
            fv_mbarrier_wait(fv_shared_address(&sh->p_full[stage]), tiles / STAGES & 1);
            tiles++;
            float first = sh->rescale[stage][fv_fragment_row(0)],
                  second = sh->rescale[stage][fv_fragment_row(1)];
            if (__any_sync(~0u, first != 1.0f || second != 1.0f)) scale_rows(out, first, second);

            fv_wgmma_pin(out[0]);
            fv_wgmma_pin(out[1]);
            fv_wgmma_fence();
#pragma unroll
            for (int h = 0; h < 2; h++) {
#pragma unroll
                for (int k = 0; k < 4; k++)
                    fv_wgmma<TYPE, 128, false, true>(
                        out[h], fv_descriptor_advance(fv_descriptor(tile), P_OFFSET + 32 * k),
                        fv_key_step(tile, fv_share_panel(group, h), k), true);
                fv_wgmma_commit();
            }
            next = fv_read_note(&sh->feed.note[stage]).next;
            if (next != FV_SAME_BLOCK)
                for (int i = 0; i < 2; i++) finish[i] = sh->finish[stage][fv_fragment_row(i)];
            fv_wgmma_wait<1>();
            fv_pipe_release(&sh->feed.half[stage][0]);
            fv_wgmma_wait<0>();
            fv_pipe_release(&sh->feed.half[stage][1]);
            fv_wgmma_pin(out[0]);
            fv_wgmma_pin(out[1]);
        } while (next == FV_SAME_BLOCK);

        scale_rows(out, finish[0], finish[1]);
        fv_head_block block = fv_head_block_at(index, (int)a->in.q.shape[1]);
#pragma unroll
        for (int p = 0; p < 4; p++)
            fv_write_fragment(fv_head_rows(&a->out, block) +
                                  (fv_share_panel(group, p / 2) + p % 2) * FV_PANEL_ROW_BYTES,
                              2 * FV_VALUE_DIM, block.count, sh->staging[4 * group + fv_warp_in_group()],
                              fv_round_fragment<TYPE>(out[p / 2] + p % 2 * 32));
    }
}

template <int TYPE, int D>
FV_KERNEL(THREADS, 1)
attention_forward_sm90(FV_PARAMS(forward_params) p) {
    forward_shared *sh = (forward_shared *)fv_shared_memory();
    if (threadIdx.x == 0) {
        fv_key_feed_init(&sh->feed, 8, 4);
        for (int s = 0; s < STAGES; s++) fv_mbarrier_init(fv_shared_address(&sh->p_full[s]), 4);
    }
    __syncthreads();

    int group = fv_uniform((int)(threadIdx.x / FV_WARPGROUP));
    if (group == 0) {
        fv_registers_release<PREG>();
        fv_run_key_feed<D, STAGES, false>(&sh->feed, &p.a.in, &p.queue, (int32_t)blockIdx.x,
                                          fv_shared_address(sh->q), fv_shared_address(sh->kv), {});
    } else if (group == 1) {
        fv_registers_acquire<192 - PREG>();
        run_scores<TYPE, D>(&p.a, sh);
    } else {
        fv_registers_acquire<160>();
        run_values<TYPE>(&p.a, sh, group - 2);
    }
}

static const char *refusal(const void *args, const fv_device *) {
    const fv_attention_forward_args *a = (const fv_attention_forward_args *)args;
    return fv_key_feed_refusal(&a->in, &a->out);
}

static int64_t head_blocks(const fv_attention_forward_args *a) {
    return a->in.q.shape[0] * fv_blocks_per_token(a->in.q.shape[1]);
}

/* The queue's counter, where thread blocks have more than their first head block to do. */
static size_t workspace(const void *args, const fv_device *device) {
    return head_blocks((const fv_attention_forward_args *)args) > device->processors ? sizeof(int32_t) : 0;
}

static fv_status run(const void *args, const fv_call *call) {
    const fv_attention_forward_args *a = (const fv_attention_forward_args *)args;
    int32_t grid = (int32_t)fv_min(head_blocks(a), call->device.processors);
    size_t counter_bytes = workspace(a, &call->device);
    forward_params p = {*a, {counter_bytes ? (int32_t *)call->work : NULL, grid, (int32_t)head_blocks(a)}};
    FV_TRY(fv_gpu_zero(call->work, counter_bytes, call));

    static void (*const kernels[2][2])(forward_params) = {
        {attention_forward_sm90<FV_BFLOAT16, 512>, attention_forward_sm90<FV_BFLOAT16, 576>},
        {attention_forward_sm90<FV_FLOAT16, 512>, attention_forward_sm90<FV_FLOAT16, 576>}};
    return fv_launch(kernels[a->in.q.dtype == FV_FLOAT16][a->in.q.shape[2] == 576], grid, THREADS,
                     sizeof(forward_shared), call, p);
}

FV_IMPL fv_attention_forward_sm90 = {FV_BACKEND_SM90, refusal, workspace, run};
