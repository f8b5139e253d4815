/* The products of the indexer's backward, Hopper. A block stays on its multiprocessor.
 *
 * Warps     0-7    two warpgroups with 64 held rows each; one gates while the other multiplies
 *           8-11   load each piece's held tile, and then its streamed ones
 * Shared    stages  148 KiB  four tiles, each with its coefficients
 * Barriers  full[s]   8-11 -> 0-7: two arrivals for each thread, for its copies and for its weight
 *           empty[s]  0-7 -> 8-11
 * Numerics  f32 sums in a fixed order, of coefficients rounded to 16 bits, or to two such parts for dq. */
#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/pipeline.cuh"
#include "ops/indexer_backward/gpu.cuh"

enum { GROUPS = FV_SUMMING_WARPS / 4, THREADS = (GROUPS + 1) * FV_WARPGROUP, STAGES = 4 };

struct backward_shared {
    stage stages[STAGES];
    fv_pipe pipes[STAGES];
    piece pieces[STAGES]; /* with a held tile */
    bool more[STAGES];    /* whether another piece follows */
};

FV_DEVICE stage *reserve(backward_shared *sh, uint32_t n) {
    fv_pipe_reserve(&sh->pipes[n % STAGES], n / STAGES);
    return &sh->stages[n % STAGES];
}

FV_DEVICE void send(backward_shared *sh, uint32_t n) {
    fv_pipe_send(&sh->pipes[n % STAGES]);
    fv_arrive(&sh->pipes[n % STAGES].full);
}

FV_DEVICE const stage *await(backward_shared *sh, uint32_t n) {
    fv_pipe_await(&sh->pipes[n % STAGES], n / STAGES);
    return &sh->stages[n % STAGES];
}

FV_DEVICE void release(backward_shared *sh, uint32_t n) { fv_pipe_release(&sh->pipes[n % STAGES]); }

FV_DEVICE void run_loads(const fv_backward_plan &p, backward_shared *sh) {
    uint32_t n = 0;
    for (share_walk walk = start_walk(p); walk.next < walk.end;) {
        piece c = next_piece(p, walk);
        load_held(p, reserve(sh, n), c);
        if (loader() == 0) sh->pieces[n % STAGES] = c, sh->more[n % STAGES] = walk.next < walk.end;
        send(sh, n++);
        for (; c.steps > 0; c.steps--, c.streamed += stream_stride(p, c)) {
            load_streamed(p, reserve(sh, n), c);
            send(sh, n++);
        }
    }
    fv_pipe_drain();
}

template <int TYPE>
FV_DEVICE void start_sums(float (&sums)[64], const fv_fragment (&u)[2], uint64_t rows) {
#pragma unroll
    for (int k = 0; k < 8; k++)
        fv_wgmma_from_registers<TYPE, FV_INDEX_DIM, true>(
            sums, u[k / 4].step[k % 4], fv_descriptor_advance(rows, 16 * k * FV_PANEL_ROW_BYTES), true);
}

/* Takes the tiles after tile n. Returns the last one's number, and leaves it to be released. */
template <int TYPE, bool KEYS_HELD>
FV_DEVICE uint32_t run_steps(const fv_backward_plan &p, backward_shared *sh, uint32_t n, int steps,
                             const held_rows &held, float (&sums)[64]) {
#pragma unroll 1
    for (steps = fv_uniform(steps); steps > 0; steps--) {
        const stage *tile = await(sh, ++n);
        uint64_t rows = fv_descriptor(fv_shared_address(tile->rows), FV_DENSE_PANEL_BYTES);
        float x[64];
        fv_wgmma_fence();
#pragma unroll
        for (int k = 0; k < 8; k++)
            fv_wgmma_from_registers<TYPE, FV_DENSE_ROWS, false>(
                x, held.panels[k / 4].step[k % 4],
                fv_descriptor_advance(rows, k / 4 * FV_DENSE_PANEL_BYTES + k % 4 * 32), k > 0);
        fv_wgmma_commit();
        fv_wgmma_wait<0>();
        fv_wgmma_pin(x);
        release(sh, n - 1);

        fv_fragment u[2], remainders[2];
        if constexpr (KEYS_HELD)
            gate_keys<TYPE>(u, x, tile, p.shift, held.boost);
        else
            gate_queries<TYPE>(u, remainders, x, tile, p.shift, held.boost);
        fv_wgmma_fence();
        start_sums<TYPE>(sums, u, rows);
        if constexpr (!KEYS_HELD) start_sums<TYPE>(sums, remainders, rows);
        fv_wgmma_commit();
        if constexpr (!KEYS_HELD) fv_wgmma_wait<0>(), fv_wgmma_pin(sums); /* x needs u's registers */
    }
    fv_wgmma_wait<0>();
    fv_wgmma_pin(sums);
    return n;
}

template <int TYPE>
FV_DEVICE void run_sums(const fv_backward_plan &p, backward_shared *sh) {
    share_walk walk = start_walk(p);
    for (uint32_t n = 0, more = walk.next < walk.end; fv_uniform((int)more); n++) {
        const stage *first = await(sh, n);
        piece c = sh->pieces[n % STAGES];
        more = sh->more[n % STAGES], c.keys_held = fv_uniform(c.keys_held);
        held_rows held = take_held<TYPE>(p, first, c);
        float sums[64] = {};
        fv_wgmma_pin(sums);
        n = c.keys_held ? run_steps<TYPE, true>(p, sh, n, c.steps, held, sums)
                        : run_steps<TYPE, false>(p, sh, n, c.steps, held, sums);
        release(sh, n);
        finish_piece<TYPE>(p, c, held, sums);
    }
}

template <int TYPE>
FV_KERNEL(THREADS, 1)
indexer_backward_sm90(FV_PARAMS(fv_backward_plan) p) {
    backward_shared *sh = (backward_shared *)fv_fixed_shared_memory();
    if (threadIdx.x < STAGES) {
        fv_mbarrier_init(fv_shared_address(&sh->pipes[threadIdx.x].full), 2 * FV_WARPGROUP);
        fv_mbarrier_init(fv_shared_address(&sh->pipes[threadIdx.x].empty), GROUPS * FV_WARPGROUP);
    }
    __syncthreads();
    if (fv_uniform((int)threadIdx.x / FV_WARPGROUP) == GROUPS) {
        fv_registers_release<56>();
        run_loads(p, sh);
    } else {
        fv_registers_acquire<224>();
        run_sums<TYPE>(p, sh);
    }
}

static fv_status run(const void *args, const fv_call *call) {
    fv_backward_plan p;
    FV_TRY(fv_plan_backward((const fv_indexer_scores_backward_args *)args, call, &p));
    return fv_launch(p.a.in.q.dtype == FV_FLOAT16 ? indexer_backward_sm90<FV_FLOAT16>
                                                  : indexer_backward_sm90<FV_BFLOAT16>,
                     p.blocks, THREADS, sizeof(backward_shared), call, p);
}

FV_IMPL fv_indexer_scores_backward_sm90 = {FV_BACKEND_SM90, NULL, fv_backward_workspace, run};
