/* The weight gradient on the CPU. A task is a block of one expert's matrix, over all of its tokens. */
#include "ops/grouped_gemm/cpu_product.h"

typedef struct {
    const fv_grouped_wgrad_args *args;
    fv_product_job products;
    int64_t row_blocks, column_blocks;
} wgrad_job;

static wgrad_job plan_job(const fv_grouped_wgrad_args *args, const fv_device *device, fv_arena *arena) {
    const int64_t *shape = args->out.shape;
    const double work = (double)shape[1] * (double)shape[2] * (double)(fv_depth(&args->in.a) + 8 * shape[0]);
    wgrad_job job = {args, fv_plan_products(&args->in, shape[0] * shape[1], shape[2], work, device, arena), 0,
                     0};
    job.row_blocks = fv_ceil_div(shape[1], job.products.block_rows);
    job.column_blocks = fv_ceil_div(shape[2], FV_BLOCK_COLUMNS);
    return job;
}

static void run_block(const void *context, int worker, int64_t task) {
    const wgrad_job *job = context;
    const fv_grouped_wgrad_args *args = job->args;
    const fv_product_job *products = &job->products;
    const int64_t blocks = job->row_blocks * job->column_blocks, expert = task / blocks;
    const int64_t begin = fv_begin_of(products, expert), tokens = products->ends[expert] - begin;
    if (!tokens && args->accumulate) return;

    const int64_t width = args->out.shape[2], column = task % job->column_blocks * FV_BLOCK_COLUMNS;
    const int64_t row = task % blocks / job->column_blocks * products->block_rows,
                  bytes = fv_dtype_bytes(args->out.dtype);
    const fv_block_product p = {
        fv_expert_tokens(&args->in.a, args->ragged, begin, tokens),
        fv_expert_tokens(&args->in.b, args->ragged, begin, tokens),
        tokens,
        fv_span_of(row, products->block_rows, args->out.shape[1]),
        {fv_span_of(column, FV_PANEL, width), fv_span_of(column + FV_PANEL, FV_PANEL, width)},
        task / job->column_blocks};
    const fv_destination to = {fv_expert_data(&args->out, &args->out_addresses, expert) +
                                   (row * width + column) * bytes,
                               width * bytes,
                               args->out.dtype,
                               p.panels[0].count + p.panels[1].count,
                               fv_global_scale(products, expert),
                               args->accumulate};
    if (tokens)
        fv_multiply_block(products, worker, &p, to);
    else if (column == 0) /* the first block clears whole rows */
        memset(to.data, 0, (size_t)(p.rows.count * to.row_bytes));
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan_job(args, device, &arena);
    return arena.used;
}

static fv_status run(const void *arguments, const fv_call *call) {
    const fv_grouped_wgrad_args *args = arguments;
    fv_arena arena = {call->work, 0};
    const wgrad_job job = plan_job(args, &call->device, &arena);
    fv_start_products(&job.products, fv_depth(&args->in.a), fv_wgrad_token_step(&args->in));
    fv_run_tasks(run_block, &job, args->out.shape[0] * job.row_blocks * job.column_blocks,
                 job.products.workers);
    return FV_OK;
}

FV_IMPL fv_grouped_wgrad_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, workspace, run};
