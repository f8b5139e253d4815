/* Compaction of ids on any GPU. A warp takes a row, and a vote gives each live slot its place. */
#include "gpu/select/marks.cuh"
#include "rules/compact.h"

enum { THREADS = 128, ROWS = THREADS / 32, LOADS_IN_FLIGHT = 8 };

FV_KERNEL(THREADS, 1) compact_rows(FV_PARAMS(fv_compact_indices_args) args) {
    int64_t row = (int64_t)blockIdx.x * ROWS + threadIdx.x / 32;
    if (row >= args.indices.shape[0]) return;
    int32_t lane = (int32_t)threadIdx.x % 32, width = (int32_t)args.indices.shape[1], count = 0;
    fv_compact_row r = fv_start_compact_row(&args, row);
    int32_t *out = (int32_t *)args.out_indices.data + row * width;
    for (int32_t first = 0; first < r.length; first += 32 * LOADS_IN_FLIGHT) {
        int32_t ids[LOADS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++)
            if (!fv_compact_slot(&args, r, first + 32 * i + lane, &ids[i])) ids[i] = FV_DEAD;
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            unsigned live = __ballot_sync(~0u, ids[i] != FV_DEAD);
            int32_t slot = first + 32 * i + lane;
            if (args.keep_slots ? slot < r.length : ids[i] != FV_DEAD)
                out[args.keep_slots ? slot : count + fv_marks_below(live, lane)] = ids[i];
            count += __popc(live);
        }
    }
    for (int32_t slot = (args.keep_slots ? r.length : count) + lane; slot < width; slot += 32)
        out[slot] = FV_DEAD;
    if (lane == 0) ((int32_t *)args.out_lengths.data)[row] = count;
}

static fv_status run(const void *arguments, const fv_call *call) {
    const fv_compact_indices_args *args = (const fv_compact_indices_args *)arguments;
    return fv_launch(compact_rows, fv_ceil_div(args->indices.shape[0], ROWS), THREADS, 0, call, *args);
}

FV_IMPL fv_compact_indices_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, NULL, run};
