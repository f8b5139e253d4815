/* Key ranges on any GPU. A thread takes a row. */
#include "gpu/ptx/launch.cuh"
#include "rules/causal.h"

enum { THREADS = 128 };

FV_KERNEL(THREADS, 1) write_key_ranges(FV_PARAMS(fv_key_ranges_args) args) {
    int64_t row = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (row < args.starts.shape[0]) fv_write_key_range(&args, fv_segment_of_row(&args, row), row);
}

static fv_status run(const void *arguments, const fv_call *call) {
    const fv_key_ranges_args *args = (const fv_key_ranges_args *)arguments;
    return fv_launch(write_key_ranges, fv_ceil_div(args->starts.shape[0], THREADS), THREADS, 0, call, *args);
}

FV_IMPL fv_key_ranges_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, NULL, run};
