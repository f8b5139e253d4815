/* The products of the indexer's backward, for any chip since Ampere. A block stays on its multiprocessor.
 *
 * Warps     8 equal ones with 16 held rows each. The two halves of the block take turns to load.
 * Shared    stages  74 KiB  two tiles, each with its coefficients
 * Barriers  one of the whole block for each tile: it has landed, and all are done with the one before
 * Numerics  f32 sums in a fixed order, of coefficients rounded to 16 bits, or to two such parts for dq. */
#include "gpu/tile/warp_product.cuh"
#include "ops/indexer_backward/gpu.cuh"

enum { THREADS = 32 * FV_SUMMING_WARPS, STAGES = 2 };
static_assert(STAGES * sizeof(stage) <= FV_LEAST_SHARED_BYTES, "too much shared memory");

FV_DEVICE bool loads(uint32_t n) { return threadIdx.x / FV_DENSE_ROWS == n % STAGES; }

/* Waits for tile n, and starts on the piece's next. */
FV_DEVICE const stage *await(const fv_backward_plan &p, stage *stages, uint32_t n, piece &c) {
    fv_copy_commit();
    fv_copy_wait<0>();
    __syncthreads();
    if (c.steps > 0 && loads(n + 1)) load_streamed(p, &stages[(n + 1) % STAGES], c);
    c.streamed += stream_stride(p, c);
    return &stages[n % STAGES];
}

template <int TYPE>
FV_KERNEL(THREADS, 1)
indexer_backward_sm80(FV_PARAMS(fv_backward_plan) p) {
    stage *stages = (stage *)fv_shared_memory();
    uint32_t n = 0;
    for (share_walk walk = start_walk(p); walk.next < walk.end; n++) {
        piece c = next_piece(p, walk);
        if (loads(n)) load_held(p, &stages[n % STAGES], c);
        held_rows held = take_held<TYPE>(p, await(p, stages, n, c), c);
        float products[16][4] = {};
#pragma unroll 1
        while (c.steps-- > 0) {
            const stage *tile = await(p, stages, ++n, c);
            uint32_t rows = fv_shared_address(tile->rows);
            float dots[16][4] = {}, x[64];
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++)
                fv_warp_dots<TYPE>(dots, held.panels[panel], rows + panel * FV_DENSE_PANEL_BYTES);
            memcpy(x, dots, sizeof x);
            fv_fragment u[2], remainders[2];
            auto add = [&](const fv_fragment(&part)[2]) {
#pragma unroll
                for (int half = 0; half < 2; half++)
                    fv_warp_mix<TYPE>(products, part[half], rows + half * FV_PANEL_BYTES,
                                      FV_DENSE_PANEL_BYTES);
            };
            if (c.keys_held) {
                gate_keys<TYPE>(u, x, tile, p.shift, held.boost);
            } else {
                gate_queries<TYPE>(u, remainders, x, tile, p.shift, held.boost);
                add(remainders);
            }
            add(u);
        }
        float sums[64];
        memcpy(sums, products, sizeof sums);
        finish_piece<TYPE>(p, c, held, sums);
    }
}

static fv_status run(const void *args, const fv_call *call) {
    fv_backward_plan p;
    FV_TRY(fv_plan_backward((const fv_indexer_scores_backward_args *)args, call, &p));
    return fv_launch(p.a.in.q.dtype == FV_FLOAT16 ? indexer_backward_sm80<FV_FLOAT16>
                                                  : indexer_backward_sm80<FV_BFLOAT16>,
                     p.blocks, THREADS, STAGES * sizeof(stage), call, p);
}

FV_IMPL fv_indexer_scores_backward_sm80 = {FV_BACKEND_SM80, NULL, fv_backward_workspace, run};
