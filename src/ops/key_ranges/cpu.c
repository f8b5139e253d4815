/* Key ranges on the CPU. */
#include "cpu/parallel.h"
#include "rules/causal.h"

enum { TASK_ROWS = 1024 };

static void write_ranges(const void *arguments, int worker, int64_t task) {
    (void)worker;
    const fv_key_ranges_args args = *(const fv_key_ranges_args *)arguments;
    int64_t end = fv_min((task + 1) * TASK_ROWS, args.starts.shape[0]);
    for (int64_t row = task * TASK_ROWS; row < end;) {
        fv_segment segment = fv_segment_of_row(&args, row);
        for (int64_t stop = fv_min(segment.same_until, end); row < stop; row++)
            fv_write_key_range(&args, segment, row);
    }
}

static fv_status run(const void *args, const fv_call *call) {
    int64_t rows = ((const fv_key_ranges_args *)args)->starts.shape[0];
    fv_run_tasks(write_ranges, args, fv_ceil_div(rows, TASK_ROWS),
                 fv_worker_count(&call->device, 5.0 * (double)rows));
    return FV_OK;
}

FV_IMPL fv_key_ranges_cpu = {.backends = FV_BACKEND_CPU, .run = run};
