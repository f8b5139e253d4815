/* Sparse attention backward on Hopper. A thread block stays on its multiprocessor and draws head blocks.
 *
 * Adding rows into dkv binds it, so one warpgroup does little else, and the others stay a tile ahead. A key
 * that neighbours have in common is added to once (sm90_lists.cuh). Tokens of 32 heads or fewer share a block
 * for that. Otherwise two thread blocks are partners in a cluster, and sum such keys' rows between them.
 *
 * Warps     0-1   load q, dout, tiles of 64 keys and, at both ends of a row, its out       sm90_loads.cuh
 *           2     reads the ids, orders each tile, and keeps pace                          sm90_orders.cuh
 *           3     asks L2 for the keys' sums                                               sm90_prefetch.cuh
 *           4-7   p, ds and the mass; columns 0-255 of dq, and those past d_v              sm90_scores.cuh
 *           8-11  the tile's rows of dkv; columns 256-511 of dq                            sm90_keys.cuh
 *           12-15 only with repeatable sums: add those rows                                sm90_adders.cuh
 * Shared    q 72 KiB, dout 64 KiB, one tile and then its p 72 KiB, its ds 8 KiB, and strips 8 KiB
 * Barriers  order.pipe       2 -> 0-1; freed by 8-11
 *           PREFETCH         2 <-> 3
 *           heads            0-1 -> 4-7; freed by 8-11
 *           part             0-1 -> 4-7, who free both; 8-11 free the second too, and ds and p with it.
 *                            They wait for it only when it holds out
 *           AMONG_SCORES     4-7, before p takes the last panel, and for a vote
 *           order.ready      4-7 -> 8-11: ds and p are written.  2 -> 8-11: the tile is due
 *           SLOT_FULL        8-11 -> 12-15, and SLOT_FREE back
 *           traded           8-11 -> 8-11 of the partner
 *           ticket_pipe      2 of rank 0 -> 2 of rank 1
 *           swept            4-7 -> 0-2 and 4-11: the row's residuals are written
 * Numerics  A row whose delta proves too far off is swept again, to add what corrects it (sm90_mend.cuh). */

#include "gpu/ptx/address.cuh"
#define FV_THREAD fv_thread_here()

#include "ops/attention_backward/gpu_mass.cuh"
#include "ops/attention_backward/sm90_finite.cuh"
#include "ops/attention_backward/sm90_keys.cuh"
#include "ops/attention_backward/sm90_loads.cuh"
#include "ops/attention_backward/sm90_orders.cuh"
#include "ops/attention_backward/sm90_plan.cuh"
#include "ops/attention_backward/sm90_scores.cuh"

enum { THREADS = 3 * FV_WARPGROUP, LOADERS = 64 };

/* Registers for each thread of the first warpgroup and of any fourth, of the score warps and of the key
 * warps. */
struct register_shares {
    int helpers, scores, keys;
};

template <int D, bool REPEATABLE>
constexpr register_shares
    REGISTERS = REPEATABLE ? (D == 512 ? register_shares{48, 208, 208} : register_shares{32, 240, 208})
                           : (D == 512 ? register_shares{48, 224, 232} : register_shares{32, 248, 224});

/* Both ranks run one copy of the code. With one each, addresses would be constants, but the two outgrow the
 * cache of instructions that multiprocessors share, which costs a quarter of the speed. */
template <int TYPE, int D, bool NARROW, bool REPEATABLE>
FV_KERNEL(THREADS + REPEATABLE * FV_WARPGROUP, 1)
attention_backward_sm90(FV_PARAMS(backward_params) p) {
    fv_await_previous_kernel();
    if (is_idle(&p)) return;
    backward_shared *sh = (backward_shared *)(REPEATABLE ? fv_fixed_shared_memory() : fv_operand_memory());
    if (threadIdx.x == 0) {
        for (fv_pipe &heads : sh->heads) fv_pipe_init_threads(&heads, 1, FV_WARPGROUP);
        fv_pipe_init_threads(&sh->part[0], LOADERS + 1, FV_WARPGROUP);
        fv_pipe_init_threads(&sh->part[1], LOADERS + 1, 2 * FV_WARPGROUP);
        for (tile_order &order : sh->order) {
            order.slack = FIRST_SLACK;
            fv_pipe_init_threads(&order.pipe, 32, FV_WARPGROUP);
            fv_mbarrier_init(fv_shared_address(&order.ready), FV_WARPGROUP + 32);
        }
        for (uint64_t &swept : sh->swept) fv_mbarrier_init(fv_shared_address(&swept), FV_WARPGROUP);
        for (uint64_t &traded : sh->traded) fv_mbarrier_init(fv_shared_address(&traded), 1);
        fv_pipe_init_threads(&sh->ticket_pipe, 1, 1);
    }
    /* Repeatable sums have no partners. racecheck skips their kernel, and crashes at a cluster's barrier in a
     * kernel that it skips. */
    if (REPEATABLE)
        __syncthreads();
    else
        fv_cluster_sync();

    int group = fv_uniform((int)(threadIdx.x / FV_WARPGROUP));
    if (group == 0) {
        fv_registers_release<REGISTERS<D, REPEATABLE>.helpers>();
        int warp = fv_uniform((int)(threadIdx.x / 32));
        if (warp < LOADERS / 32)
            run_loads<D, NARROW>(&p, sh);
        else if (warp == LOADERS / 32)
            run_orders<REPEATABLE>(&p, sh);
        else if (p.laps)
            run_prefetches(&p, sh);
    } else if (group == 1) {
        fv_registers_acquire<REGISTERS<D, REPEATABLE>.scores>();
        run_scores<TYPE, D, NARROW, REPEATABLE>(&p, sh);
    } else if (REPEATABLE && group == 3) {
        fv_registers_release<REGISTERS<D, REPEATABLE>.helpers>();
        run_adders<D, NARROW>(&p, sh);
    } else {
        fv_registers_acquire<REGISTERS<D, REPEATABLE>.keys>();
        run_keys<TYPE, D, NARROW, REPEATABLE>(&p, sh);
    }
}

static const char *refusal(const void *args, const fv_device *) {
    const fv_attention_backward_args *a = (const fv_attention_backward_args *)args;
    if (a->deterministic && fv_key_count(&a->in) > MOST_ADDED_KEYS)
        return "needs fewer keys for repeatable sums";
    int64_t dim = a->in.q.shape[2], values = a->out.shape[2];
    bool fits = dim > 128 && values <= FV_VALUE_DIM &&
                dim - values <= FV_PANEL_COLUMNS; /* sm80 is as fast up to 128 */
    return fits ? NULL : "needs D above 128, with d_v of 512 or less and of D - 64 or more";
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan((const fv_attention_backward_args *)args, device, &arena);
    return arena.used;
}

typedef void (*backward_kernel)(backward_params);

template <int TYPE, bool REPEATABLE>
static backward_kernel kernel_for_shape(const fv_attention_backward_args *a) {
    if (!fv_fills_key_stage(&a->in, &a->out)) return attention_backward_sm90<TYPE, 576, true, REPEATABLE>;
    return a->in.q.shape[2] == 512 ? attention_backward_sm90<TYPE, 512, false, REPEATABLE>
                                   : attention_backward_sm90<TYPE, 576, false, REPEATABLE>;
}

template <int TYPE>
static backward_kernel kernel_for(const fv_attention_backward_args *a) {
    return a->deterministic ? kernel_for_shape<TYPE, true>(a) : kernel_for_shape<TYPE, false>(a);
}

static fv_status add_rows(backward_params *p, const fv_call *call) {
    if (!p->queue.end) return FV_OK;
    int tokens = tokens_per_block(p);
    FV_TRY(fv_map_heads(&p->q_map, &p->a.in.q, tokens, FV_TILE_ROWS / tokens));
    FV_TRY(fv_map_heads(&p->dout_map, &p->a.dout, tokens, FV_TILE_ROWS / tokens));
    FV_TRY(fv_map_heads(&p->out_map, &p->a.out, tokens, FV_TILE_ROWS / tokens));
    if (p->list_lengths)
        FV_TRY(fv_launch(list_keys, p->queue.end / lists_together(p), LIST_THREADS, list_shared_bytes(p),
                         call, *p));
    backward_kernel kernel =
        p->a.in.q.dtype == FV_FLOAT16 ? kernel_for<FV_FLOAT16>(&p->a) : kernel_for<FV_BFLOAT16>(&p->a);
    return fv_launch_clusters(kernel, p->queue.first / p->cluster, p->cluster,
                              THREADS + (p->a.deterministic ? FV_WARPGROUP : 0), sizeof(backward_shared),
                              call, *p);
}

static fv_status run(const void *args, const fv_call *call) {
    const fv_attention_backward_args *a = (const fv_attention_backward_args *)args;
    fv_arena arena = {call->work, 0};
    backward_plan p = plan(a, &call->device, &arena);
    fv_gradient_sums *sums = &p.single.sums;
    FV_TRY(p.single.mass ? fv_gpu_zero(p.single.mass, fv_element_count(&a->mass) * sizeof(float), call)
                         : fv_mass_from_lse(a, call));
    for (int round = 0; round < sums->keys.rounds; round++) {
        FV_TRY(fv_start_gradient_round(a, sums, round, call));
        FV_TRY(fv_gpu_zero(p.cleared, p.cleared_bytes, call));
        if (p.merged.nonfinite) {
            p.merged.sums = *sums;
            FV_TRY(fv_launch(find_nonfinite, fv_ceil_div(searched_rows(&a->in), SEARCH_ROWS), SEARCH_THREADS,
                             0, call, p.merged));
            FV_TRY(add_rows(&p.merged, call));
        }
        FV_TRY(add_rows(&p.single, call));
    }
    return fv_finish_gradient_sums(a, sums, a->deterministic ? FV_PLAIN_ORDER : FLOAT_ORDER, call);
}

FV_IMPL fv_attention_backward_sm90 = {FV_BACKEND_SM90, refusal, workspace, run};
