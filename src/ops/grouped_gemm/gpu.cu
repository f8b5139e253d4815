/* Turns each operator's arguments into the product of gpu.cuh, and runs it a window at a time. */
#include "ops/grouped_gemm/gpu.cuh"

static fv_layout layout_of(const fv_operand &x) {
    const int bits = 8 * fv_dtype_bytes(x.data.dtype) / fv_values_per_element(x.data.dtype);
    return {(int32_t)x.data.shape[x.data.ndim - 2],
            bits,
            fv_is_transposed(&x.data),
            x.block_length,
            0,
            FV_STAGE_DEPTH * bits / 8};
}

static fv_product product_of(const fv_grouped_inputs &in, bool flipped) {
    fv_product p = {};
    p.left = flipped ? in.b : in.a;
    p.right = flipped ? in.a : in.b;
    p.flipped = flipped;
    p.left_layout = layout_of(p.left);
    p.right_layout = p.packed_layout = layout_of(p.right);
    p.ends = in.ends;
    p.experts = (int32_t)in.ends.shape[0];
    p.depth = (int32_t)fv_depth(&in.a);
    p.scratch_limit = in.scratch_limit ? in.scratch_limit : (size_t)1 << 30;
    return p;
}

static fv_product tokens_by_weights(const fv_grouped_inputs &in, const fv_expert_addresses &addresses) {
    fv_product p = product_of(in, true);
    p.addresses = addresses;
    p.tokens = p.right_layout.rows;
    p.token_step = 1;
    p.right_layout.transposed = p.packed_layout.transposed = false;
    return p;
}

fv_product fv_gemm_product(const void *args) {
    const fv_grouped_gemm_args &a = *(const fv_grouped_gemm_args *)args;
    fv_product p = tokens_by_weights(a.in, a.b_addresses);
    if (fv_is_glu(&a.activation) && !a.activation.interleaved) p.left_layout.ups = p.left_layout.rows / 2;
    fv_results &r = p.results;
    r.out = a.out, r.pre = a.pre, r.amax = a.amax;
    r.bias = a.bias, r.row_scale = a.row_scale, r.bias_scale = a.bias_scale, r.prob = a.prob;
    r.activation = a.activation;
    return p;
}

fv_product fv_glu_backward_product(const void *args) {
    const fv_grouped_glu_backward_args &a = *(const fv_grouped_glu_backward_args *)args;
    fv_product p = tokens_by_weights(a.in, a.b_addresses);
    fv_results &r = p.results;
    r.out = a.out, r.d_pre = a.d_pre, r.d_prob = a.d_prob, r.amax = a.amax;
    r.pre = a.pre, r.pre_scale = a.pre_scale, r.row_scale = a.row_scale, r.prob = a.prob;
    r.activation = a.activation;
    return p;
}

fv_product fv_wgrad_product(const void *args) {
    const fv_grouped_wgrad_args &a = *(const fv_grouped_wgrad_args *)args;
    fv_product p = product_of(a.in, fv_present(&a.in.a.scales) && a.out.shape[2] > a.out.shape[1]);
    p.wgrad = true;
    p.ragged = a.ragged;
    p.tokens = p.depth;
    p.token_step = fv_wgrad_token_step(&a.in);
    p.results.out = a.out, p.results.out_addresses = a.out_addresses, p.results.accumulate = a.accumulate;
    return p;
}

static int64_t expanded_row_bytes(const fv_product &p) {
    return fv_is_packed(&p) ? (int64_t)fv_stage_count(p.depth) * FV_PANEL_ROW_BYTES : 0;
}

/* Windows are as few as the limit allows, and as even as whole tiles allow. */
static int32_t window_rows(const fv_product &p) {
    const int64_t rows = p.right_layout.rows, tiles = fv_ceil_div(rows, FV_RIGHT_ROWS);
    if (!fv_is_packed(&p) || rows == 0) return (int32_t)rows;
    const int64_t most = fv_max((int64_t)(p.scratch_limit / (FV_RIGHT_ROWS * expanded_row_bytes(p))), 1);
    return (int32_t)fv_min(fv_ceil_div(tiles, fv_ceil_div(tiles, most)) * FV_RIGHT_ROWS, rows);
}

FV_RULE int column_groups(const fv_product *p) {
    return (int)fv_ceil_div(p->left_layout.rows, FV_PANEL_COLUMNS);
}

static size_t lay_out(fv_product *p, char *work) {
    fv_arena arena = {work, 0};
    p->count = window_rows(*p);
    p->queue = (fv_queue *)fv_arena_take(&arena, sizeof(fv_queue));
    p->spans = (fv_span *)fv_arena_take(&arena, fv_most_spans(p) * (int64_t)sizeof(fv_span));
    p->expanded = (char *)fv_arena_take(&arena, p->count * expanded_row_bytes(*p));
    if (p->ragged || fv_present(&p->addresses.data) || fv_present(&p->results.out_addresses))
        p->maps = (char *)fv_arena_take(&arena, (int64_t)p->experts * FV_EXPERT_MAP_BYTES);
    if (fv_present(&p->results.d_prob))
        p->results.d_prob_parts =
            (float *)fv_arena_take(&arena, (int64_t)sizeof(float) * column_groups(p) * p->tokens);
    return arena.used;
}

size_t fv_product_workspace(fv_product p) { return lay_out(&p, NULL); }

enum { SUM_THREADS = 128 };

FV_KERNEL(SUM_THREADS, 1) sum_d_prob(FV_PARAMS(fv_product) p) {
    const int64_t token = (int64_t)blockIdx.x * SUM_THREADS + threadIdx.x;
    if (token >= p.tokens) return;
    const int groups = token < p.queue->last_end ? column_groups(&p) : 0;
    float sum = 0.0f;
    for (int64_t group = 0; group < groups; group++) sum += p.results.d_prob_parts[group * p.tokens + token];
    ((float *)p.results.d_prob.data)[token] = sum;
}

fv_status fv_run_product(fv_product p, const fv_call *call, fv_multiply *multiply) {
    lay_out(&p, call->work);
    const fv_results &r = p.results;
    if (fv_present(&r.amax))
        FV_TRY(fv_gpu_zero(r.amax.data, sizeof(float) * fv_element_count(&r.amax), call));

    const int64_t rows = p.right_layout.rows, window = p.count;
    for (int64_t first = 0; first < rows; first += window) {
        p.first = (int32_t)first;
        p.count = (int32_t)fv_min(window, rows - first);
        if (fv_is_packed(&p))
            p.right_layout = {(int32_t)rows, 16, false, 0, 0, (int64_t)p.count * FV_PANEL_ROW_BYTES};
        FV_TRY(multiply(p, call));
    }
    if (!fv_present(&r.d_prob)) return FV_OK;
    return fv_launch(sum_d_prob, fv_ceil_div(p.tokens, SUM_THREADS), SUM_THREADS, 0, call, p);
}
