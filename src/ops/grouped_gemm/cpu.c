/* Tokens times weights on the CPU: the forward pass, and the gradient through a GLU. A task is a block of one
 * expert's tokens and of its columns. */
#include "ops/grouped_gemm/cpu_product.h"
#include "rules/activation.h"

typedef struct {
    const void *args;
    const fv_expert_addresses *addresses;
    fv_product_job products;
    int64_t column_blocks;
    int64_t *block_ends; /* [E]: the row blocks of an expert and of those before it */
    float *d_prob_parts; /* [T, column_blocks], so that their sum has a fixed order */
} tokens_job;

static tokens_job plan_job(const void *args, const fv_grouped_inputs *in,
                           const fv_expert_addresses *addresses, bool with_d_prob, const fv_device *device,
                           fv_arena *arena) {
    const int64_t tokens = in->a.data.shape[0], columns = in->b.data.shape[1];
    const double work =
        (double)(tokens + 16 * in->ends.shape[0]) * (double)columns * (double)fv_depth(&in->a);
    tokens_job job = {args,
                      addresses,
                      fv_plan_products(in, tokens, columns, work, device, arena),
                      fv_ceil_div(columns, FV_BLOCK_COLUMNS),
                      NULL,
                      NULL};
    job.block_ends = fv_arena_take(arena, in->ends.shape[0] * (int64_t)sizeof *job.block_ends);
    job.d_prob_parts =
        fv_arena_take(arena, with_d_prob ? tokens * job.column_blocks * (int64_t)sizeof(float) : 0);
    return job;
}

/* Returns the first token that belongs to no expert. */
static int64_t run_job(fv_task *task, const tokens_job *job) {
    const fv_product_job *products = &job->products;
    const int64_t experts = products->in->ends.shape[0];
    int64_t blocks = 0;
    fv_start_products(products, products->in->a.data.shape[0], 1);
    for (int64_t e = 0; e < experts; e++) {
        blocks += fv_ceil_div(products->ends[e] - fv_begin_of(products, e), products->block_rows);
        job->block_ends[e] = blocks;
    }
    fv_run_tasks(task, job, blocks * job->column_blocks, products->workers);
    return fv_begin_of(products, experts);
}

static void zero_rows_from(const fv_tensor *t, int64_t row) {
    const int64_t count = fv_present(t) ? fv_element_count(t) - row * t->stride[0] : 0;
    if (count) memset(fv_element(t, row * t->stride[0]), 0, (size_t)(count * fv_dtype_bytes(t->dtype)));
}

typedef struct {
    int64_t expert, column_block;
    fv_block_product product;
    fv_block sums;
    float scale;
} summed_block;

/* With `halves`, the second panel lies half of the weights' rows past the first. */
static summed_block sum_block(const tokens_job *job, int worker, int64_t task, bool halves) {
    const fv_product_job *products = &job->products;
    const fv_grouped_inputs *in = products->in;
    const int64_t row_block = task / job->column_blocks, width = in->b.data.shape[1];
    summed_block b = {.column_block = task % job->column_blocks};
    while (job->block_ends[b.expert] <= row_block) b.expert++;
    const int64_t first = fv_begin_of(products, b.expert) +
                          (row_block - (b.expert ? job->block_ends[b.expert - 1] : 0)) * products->block_rows;

    fv_block_product *p = &b.product;
    p->a = (fv_matrix){in->a.data.data, fv_present(&in->a.scales) ? in->a.scales.data : NULL,
                       in->a.data.stride[0], 1};
    p->b = fv_expert_weights(&in->b, job->addresses, b.expert);
    p->rows_id = row_block;
    p->depth = fv_depth(&in->a);
    p->rows = fv_span_of(first, products->block_rows, products->ends[b.expert]);
    for (int i = 0; i < FV_PANELS; i++)
        p->panels[i] =
            halves ? fv_span_of(b.column_block * FV_PANEL + i * width / 2, FV_PANEL, (i + 1) * width / 2)
                   : fv_span_of(b.column_block * FV_BLOCK_COLUMNS + i * FV_PANEL, FV_PANEL, width);
    b.sums = fv_multiply_block(products, worker, p, (fv_destination){0});
    b.scale = fv_global_scale(products, b.expert);
    return b;
}

static void store(const tokens_job *job, const fv_tensor *t, int64_t row, int64_t column, const float *values,
                  int count) {
    if (fv_present(t) && count)
        fv_narrow_any(job->products.kernels, fv_element(t, row * t->stride[0] + column), t->dtype, values,
                      1.0f, count);
}

static uint32_t largest_of(const float *values, int count, uint32_t largest) {
    for (int j = 0; j < count; j++) largest = (uint32_t)fv_max(largest, fv_magnitude_bits(values[j]));
    return largest;
}

static void multiply_by(const fv_kernels *kernels, float *values, int count, float factor) {
    if (factor != 1.0f)
        kernels->narrow(values, FV_FLOAT32, values, factor, fv_round_up(count, kernels->lanes));
}

/* Turns a row of pre, in place, into the `count` values of its activation. */
static void activate(const fv_kernels *kernels, const fv_activation *f, float *values, int count,
                     float prob) {
    if (f->kind == FV_IDENTITY) {
        multiply_by(kernels, values, count, prob);
    } else if (f->kind == FV_SQUARED_RELU) {
        for (int j = 0; j < count; j++) values[j] = prob * fv_squared_relu(f, values[j]);
    } else {
        for (int first = 0; first < count; first += FV_GLU_RUN) {
            const float *gates = values + fv_gate_column(f, first);
            fv_glu_run glu;
            kernels->glu(&glu, f, gates, gates + fv_up_distance(f, FV_PANEL));
            for (int j = 0; j < FV_GLU_RUN; j++) values[first + j] = prob * glu.value[j];
        }
    }
}

static void forward_block(const void *context, int worker, int64_t task) {
    const tokens_job *job = context;
    const fv_grouped_gemm_args *args = job->args;
    const fv_product_job *products = &job->products;
    const bool glu = fv_is_glu(&args->activation), biased = fv_present(&args->bias);
    const summed_block b = sum_block(job, worker, task, glu && !args->activation.interleaved);
    const fv_span *panels = b.product.panels;
    const int count = (panels[0].count + panels[1].count) / (glu ? 2 : 1);

    float bias[FV_PANELS][FV_PANEL] = {0};
    for (int i = 0; biased && i < FV_PANELS && panels[i].count; i++)
        products->kernels->widen(
            bias[i],
            fv_element(&args->bias, b.expert * args->bias.stride[0] + panels[i].first * args->bias.stride[1]),
            args->bias.dtype, panels[i].count, args->bias.stride[1]);
    uint32_t largest = 0;
    for (int row = 0; row < b.sums.rows; row++) {
        const int64_t token = b.product.rows.first + row;
        const float scale = b.scale * fv_factor_at(products, &args->row_scale, token);
        const float bias_scale = fv_factor_at(products, &args->bias_scale, token);
        float *values = fv_block_row(b.sums, row);
        for (int i = 0; i < FV_PANELS; i++) {
            float *pre = values + i * FV_PANEL;
            multiply_by(products->kernels, pre, panels[i].count, scale);
            for (int j = 0; biased && j < panels[i].count; j++) pre[j] += bias_scale * bias[i][j];
            store(job, &args->pre, token, panels[i].first, pre, panels[i].count);
        }
        activate(products->kernels, &args->activation, values, count,
                 fv_factor_at(products, &args->prob, token));
        store(job, &args->out, token, b.column_block * (glu ? FV_PANEL : FV_BLOCK_COLUMNS), values, count);
        if (fv_present(&args->amax)) largest = largest_of(values, count, largest);
    }
    if (fv_present(&args->amax)) fv_raise_amax((float *)args->amax.data + b.expert, largest);
}

static size_t forward_workspace(const void *arguments, const fv_device *device) {
    const fv_grouped_gemm_args *args = arguments;
    fv_arena arena = {NULL, 0};
    plan_job(args, &args->in, &args->b_addresses, false, device, &arena);
    return arena.used;
}

static fv_status run_forward(const void *arguments, const fv_call *call) {
    const fv_grouped_gemm_args *args = arguments;
    fv_arena arena = {call->work, 0};
    const tokens_job job = plan_job(args, &args->in, &args->b_addresses, false, &call->device, &arena);
    zero_rows_from(&args->amax, 0);
    const int64_t end = run_job(forward_block, &job);
    zero_rows_from(&args->out, end);
    zero_rows_from(&args->pre, end);
    return FV_OK;
}

FV_IMPL fv_grouped_gemm_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, forward_workspace, run_forward};

static void backward_block(const void *context, int worker, int64_t task) {
    const tokens_job *job = context;
    const fv_grouped_glu_backward_args *args = job->args;
    const fv_product_job *products = &job->products;
    const fv_activation *f = &args->activation;
    const summed_block b = sum_block(job, worker, task, false);
    const fv_span *panels = b.product.panels;
    const int64_t up_distance = fv_up_distance(f, args->in.b.data.shape[1]);
    const float pre_scale = fv_factor_at(products, &args->pre_scale, b.expert);

    uint32_t largest[2] = {0, 0};
    for (int row = 0; row < b.sums.rows; row++) {
        const int64_t token = b.product.rows.first + row;
        const float prob = fv_factor_at(products, &args->prob, token);
        const float row_scale = b.scale * fv_factor_at(products, &args->row_scale, token);
        float d_prob[FV_GLU_RUN] = {0};
        for (int first = 0; first < panels[0].count + panels[1].count; first += FV_GLU_RUN) {
            const int64_t column = panels[0].first + first, gates = fv_gate_column(f, column);
            float pre[2][FV_GLU_RUN], out[FV_GLU_RUN];
            for (int i = 0; i < 2; i++)
                products->kernels->widen(
                    pre[i], fv_element(&args->pre, token * args->pre.stride[0] + gates + i * up_distance),
                    args->pre.dtype, FV_GLU_RUN, 1);
            for (int j = 0; j < FV_GLU_RUN; j++) pre[0][j] *= pre_scale, pre[1][j] *= pre_scale;
            fv_glu_run glu;
            products->kernels->glu(&glu, f, pre[0], pre[1]);
            for (int j = 0; j < FV_GLU_RUN; j++) {
                const float r = row_scale * fv_block_row(b.sums, row)[first + j];
                pre[0][j] = prob * r * glu.d_gate[j];
                pre[1][j] = prob * r * glu.d_up[j];
                out[j] = prob * glu.value[j];
                d_prob[j] += r * glu.value[j];
            }
            for (int i = 0; i < 2; i++) {
                store(job, &args->d_pre, token, gates + i * up_distance, pre[i], FV_GLU_RUN);
                if (fv_present(&args->amax)) largest[i] = largest_of(pre[i], FV_GLU_RUN, largest[i]);
            }
            store(job, &args->out, token, column, out, FV_GLU_RUN);
        }
        for (int j = 1; j < FV_GLU_RUN; j++) d_prob[0] += d_prob[j];
        if (fv_present(&args->d_prob))
            job->d_prob_parts[token * job->column_blocks + b.column_block] = d_prob[0];
    }
    for (int i = 0; fv_present(&args->amax) && i < 2; i++)
        fv_raise_amax((float *)args->amax.data + 2 * b.expert + i, largest[i]);
}

static size_t backward_workspace(const void *arguments, const fv_device *device) {
    const fv_grouped_glu_backward_args *args = arguments;
    fv_arena arena = {NULL, 0};
    plan_job(args, &args->in, &args->b_addresses, fv_present(&args->d_prob), device, &arena);
    return arena.used;
}

static fv_status run_backward(const void *arguments, const fv_call *call) {
    const fv_grouped_glu_backward_args *args = arguments;
    fv_arena arena = {call->work, 0};
    const tokens_job job =
        plan_job(args, &args->in, &args->b_addresses, fv_present(&args->d_prob), &call->device, &arena);
    zero_rows_from(&args->amax, 0);
    zero_rows_from(&args->d_prob, 0);
    const int64_t end = run_job(backward_block, &job);
    zero_rows_from(&args->d_pre, end);
    zero_rows_from(&args->out, end);
    for (int64_t token = 0; fv_present(&args->d_prob) && token < end; token++)
        for (int64_t i = 0; i < job.column_blocks; i++)
            ((float *)args->d_prob.data)[token] += job.d_prob_parts[token * job.column_blocks + i];
    return FV_OK;
}

FV_IMPL fv_grouped_glu_backward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, backward_workspace, run_backward};
