#include <string.h>

#include "harness.h"

#define EACH_OPERATOR(X)                                                                                     \
    X(FORWARD, attention_forward)                                                                            \
    X(BACKWARD, attention_backward)                                                                          \
    X(INDEXER_TOPK, indexer_topk)                                                                            \
    X(INDEXER_SCORES, indexer_scores)                                                                        \
    X(TOPK, topk)                                                                                            \
    X(KEY_RANGES, key_ranges)                                                                                \
    X(COMPACT, compact_indices)                                                                              \
    X(GROUPED_GEMM, grouped_gemm)                                                                            \
    X(GROUPED_GLU_BACKWARD, grouped_glu_backward)                                                            \
    X(GROUPED_WGRAD, grouped_wgrad)                                                                          \
    X(QUANTIZE, quantize)                                                                                    \
    X(QUANTIZE_TWICE, quantize_twice)                                                                        \
    X(DEQUANTIZE, dequantize)                                                                                \
    X(COMPRESS, compressor_forward)                                                                          \
    X(COMPRESS_BACKWARD, compressor_backward)                                                                \
    X(ENTRY_LAYOUT, entry_layout)
#define NAME(id, name) [id] = #name,
#define PLAN(id, name)                                                                                       \
    if (op == (id)) return fv_##name##_plan(args, plan);
#define RUN(id, name)                                                                                        \
    if (op == (id)) return fv_##name(args, work, bytes, NULL);

const char *const operator_names[OPERATORS] = {EACH_OPERATOR(NAME)};

fv_status plan_call(operator_id op, const void *args, fv_plan *plan) {
    EACH_OPERATOR(PLAN)
    fail_at(__FILE__, __LINE__, "no operator %d", op);
}

fv_status run_call(operator_id op, const void *args, void *work, size_t bytes) {
    EACH_OPERATOR(RUN)
    fail_at(__FILE__, __LINE__, "no operator %d", op);
}

static uint32_t seed;

static uint32_t draw(void) {
    seed = seed * 1664525u + 1013904223u;
    return seed >> 8;
}

/* Mostly in [0, limit]. */
static int64_t draw_integer(int64_t limit) {
    const int64_t extremes[] = {-1, -3, INT32_MIN, INT32_MAX, INT64_MIN, INT64_MAX, (int64_t)1 << 32};
    uint32_t kind = draw() % 28;
    return kind < 7 ? extremes[kind] : draw() % (limit + 1);
}

size_t width_of(int32_t dtype) {
    if (dtype == FV_BFLOAT16 || dtype == FV_FLOAT16) return 2;
    return dtype == FV_INT64 ? 8 : dtype == FV_FLOAT32 || dtype == FV_INT32 ? 4 : 1;
}

/* Floats get any sign and mantissa, and a size from 1/2 to 1. FP4 gets any codes. */
static void draw_element(unsigned char *to, int32_t dtype, int64_t limit) {
    if (dtype == FV_INT64)
        *(int64_t *)to = draw_integer(limit);
    else if (dtype == FV_INT32)
        *(int32_t *)to = (int32_t)draw_integer(limit);
    else if (dtype == FV_FLOAT32)
        *(uint32_t *)to = (draw() << 8 & 0x807fffff) | 0x3f000000;
    else if (dtype == FV_FLOAT8_E8M0)
        *to = 126 + draw() % 2;
    else if (width_of(dtype) == 1)
        *to = dtype == FV_FLOAT8_E4M3 ? (draw() & 0x87) | 0x30 : (unsigned char)draw();
    else
        *(uint16_t *)to = dtype == FV_BFLOAT16 ? (draw() & 0x807f) | 0x3f00 : (draw() & 0x83ff) | 0x3800;
}

enum { OUTPUT = -1, FLOATS = 0 };

/* `contents` is OUTPUT, FLOATS, or the limit of integers. */
static void add(call *c, const char *name, fv_tensor *t, fv_dtype dtype, int64_t contents, int32_t ndim,
                const int64_t *shape) {
    size_t width = width_of(dtype), bytes = width;
    for (int i = 0; i < ndim; i++) bytes *= (size_t)shape[i];
    buffer memory = new_buffer(bytes, 0xee);
    for (size_t i = 0; contents != OUTPUT && i < bytes; i += width)
        draw_element(memory.data + i, dtype, contents);
    *t = fv_contiguous(memory.data, dtype, FV_CPU, ndim, shape);
    c->tensors[c->tensor_count++] = (argument){name, t, contents == OUTPUT, memory};
}

#define ADD(owner, field, dtype, contents, ...)                                                              \
    add(c, #field, &(owner)->field, dtype, contents, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),     \
        (int64_t[]){__VA_ARGS__})

static void make_attention(call *c, sizes s) {
    fv_attention_forward_args *f = &c->args.forward;
    fv_attention_backward_args *b = &c->args.backward;
    fv_attention_inputs *in = c->op == FORWARD ? &f->in : &b->in;
    int64_t value_dim = s.dim > 16 ? s.dim - 16 : s.dim;
    in->scale = 0.1f;
    ADD(in, q, s.dtype, FLOATS, s.rows, s.heads, s.dim);
    ADD(in, kv, s.dtype, FLOATS, s.keys, s.dim);
    ADD(in, indices, FV_INT64, s.keys, s.rows, s.slots);
    ADD(in, lengths, FV_INT32, 2 * s.slots, s.rows);
    ADD(in, sink, s.dtype, FLOATS, s.heads);
    if (c->op == FORWARD) {
        f->size = sizeof *f;
        ADD(f, out, s.dtype, OUTPUT, s.rows, s.heads, value_dim);
        ADD(f, lse, FV_FLOAT32, OUTPUT, s.rows, s.heads);
        return;
    }
    b->size = sizeof *b;
    ADD(b, out, s.dtype, FLOATS, s.rows, s.heads, value_dim);
    ADD(b, lse, FV_FLOAT32, FLOATS, s.rows, s.heads);
    ADD(b, dout, s.dtype, FLOATS, s.rows, s.heads, value_dim);
    ADD(b, dq, s.dtype, OUTPUT, s.rows, s.heads, s.dim);
    ADD(b, dkv, s.dtype, OUTPUT, s.keys, s.dim);
    ADD(b, d_sink, FV_FLOAT32, OUTPUT, s.heads);
}

static void add_indexer_inputs(call *c, fv_indexer_inputs *in, sizes s) {
    int64_t heads = (s.heads + 1) / 2;
    in->scale = 1;
    ADD(in, q, s.dtype, FLOATS, s.rows, heads, FV_INDEX_DIM);
    ADD(in, k, s.dtype, FLOATS, s.keys, FV_INDEX_DIM);
    ADD(in, weights, s.dtype, FLOATS, s.rows, heads);
    ADD(in, k_scale, FV_FLOAT32, FLOATS, s.keys);
    ADD(in, starts, FV_INT64, s.keys / 4, s.rows);
    ADD(in, ends, FV_INT32, 2 * s.keys, s.rows);
}

static void add_selection(call *c, fv_selection *out, sizes s) {
    const int64_t shape[] = {s.rows, s.slots};
    add(c, "out.indices", &out->indices, FV_INT32, OUTPUT, 2, shape);
    add(c, "out.lengths", &out->lengths, FV_INT32, OUTPUT, 1, shape);
    add(c, "out.scores", &out->scores, FV_FLOAT32, OUTPUT, 2, shape);
}

static void make_indexer_topk(call *c, sizes s) {
    c->args.size = sizeof c->args.indexer_topk;
    add_indexer_inputs(c, &c->args.indexer_topk.in, s);
    add_selection(c, &c->args.indexer_topk.out, s);
}

static void make_indexer_scores(call *c, sizes s) {
    c->args.size = sizeof c->args.indexer_scores;
    add_indexer_inputs(c, &c->args.indexer_scores.in, s);
    ADD(&c->args.indexer_scores, scores, FV_FLOAT32, OUTPUT, s.rows, s.keys);
}

static void make_topk(call *c, sizes s) {
    fv_topk_args *a = &c->args.topk;
    a->size = sizeof *a;
    ADD(a, scores, s.dtype, FLOATS, s.rows, s.keys);
    ADD(a, lengths, FV_INT64, 2 * s.keys, s.rows);
    add_selection(c, &a->out, s);
}

static void make_key_ranges(call *c, sizes s) {
    fv_key_ranges_args *a = &c->args.key_ranges;
    *a = (fv_key_ranges_args){sizeof *a, .ratio = 3};
    ADD(a, starts, FV_INT32, OUTPUT, s.rows);
    ADD(a, ends, FV_INT32, OUTPUT, s.rows);
    ADD(a, cu_seqlens_q, FV_INT32, s.rows, s.heads + 1);
    ADD(a, cu_seqlens_k, FV_INT64, s.keys, s.heads + 1);
    ADD(a, q_causal_offsets, FV_INT64, s.keys, s.heads);
}

static void make_compact(call *c, sizes s) {
    fv_compact_indices_args *a = &c->args.compact;
    *a = (fv_compact_indices_args){sizeof *a, .local = (int32_t)(s.rows % 2)};
    ADD(a, indices, FV_INT64, s.keys, s.rows, s.slots);
    ADD(a, lengths, FV_INT32, 2 * s.slots, s.rows);
    ADD(a, starts, FV_INT64, s.keys / 4, s.rows);
    ADD(a, ends, FV_INT32, 2 * s.keys, s.rows);
    ADD(a, out_indices, FV_INT32, OUTPUT, s.rows, s.slots);
    ADD(a, out_lengths, FV_INT32, OUTPUT, s.rows);
}

/* The keys are the tokens, the heads the ratio, and the rows the entries. */
static void make_compressor(call *c, sizes s) {
    fv_compressor_backward_args *b = &c->args.compress_backward;
    fv_compressor_inputs *in = c->op == COMPRESS ? &c->args.compress.in : &b->in;
    c->args.size = c->op == COMPRESS ? sizeof c->args.compress : sizeof *b;
    in->overlap = (int32_t)(s.heads % 2);
    int64_t width = in->overlap ? 2 * s.dim : s.dim;
    ADD(in, values, s.dtype, FLOATS, s.keys, width);
    ADD(in, gates, s.dtype, FLOATS, s.keys, width);
    ADD(in, bias, FV_FLOAT32, FLOATS, s.heads, width);
    ADD(in, cu_seqlens, FV_INT64, s.keys, 14);
    ADD(in, cu_entries, FV_INT32, s.rows, 14);
    for (int i = 0; i < 10; i++) { /* wild values alone would leave no segment whole */
        ((int64_t *)in->cu_seqlens.data)[i] = i * s.keys / 10;
        ((int32_t *)in->cu_entries.data)[i] = (int32_t)(i * s.rows / 10);
    }
    if (c->op == COMPRESS) {
        ADD(&c->args.compress, entries, s.dtype, OUTPUT, s.rows, s.dim);
        return;
    }
    ADD(b, d_entries, s.dtype, FLOATS, s.rows, s.dim);
    ADD(b, d_values, s.dtype, OUTPUT, s.keys, width);
    ADD(b, d_gates, s.dtype, OUTPUT, s.keys, width);
    ADD(b, d_bias, FV_FLOAT32, OUTPUT, s.heads, width);
}

static void make_entry_layout(call *c, sizes s) {
    fv_entry_layout_args *a = &c->args.entry_layout;
    a->size = sizeof *a;
    a->ratio = s.heads;
    ADD(a, cu_seqlens, FV_INT64, s.keys, s.rows + 1);
    ADD(a, cu_entries, FV_INT32, OUTPUT, s.rows + 1);
    ADD(a, positions, FV_INT32, OUTPUT, s.slots);
}

/* For the experts, rows are tokens, heads are experts, dim is K and slots gives N. The type picks a format.
 */
typedef struct {
    fv_dtype data, scales;
    int64_t packing, block;
} format;

static format format_of(sizes s) {
    if (s.dtype == FV_BFLOAT16) return (format){FV_FLOAT4_E2M1X2, FV_FLOAT8_E4M3, 2, 16};
    return (format){s.dtype == FV_FLOAT16 ? FV_FLOAT8_E4M3 : FV_FLOAT4_E2M1X2, FV_FLOAT8_E8M0,
                    s.dtype == FV_FLOAT16 ? 1 : 2, 32};
}

static int64_t round_up(int64_t number, int64_t step) { return (number + step - 1) / step * step; }

/* Without `experts` it is one matrix. */
static void add_operand(call *c, fv_operand *x, format f, int64_t experts, int64_t rows, int64_t depth) {
    const bool first = c->tensor_count == 0;
    const int64_t data[] = {experts, rows, depth / f.packing};
    const int64_t scales[] = {experts, round_up(rows, 128) * round_up(depth, 4 * f.block) / f.block};
    add(c, first ? "a" : "b", &x->data, f.data, FLOATS, experts ? 3 : 2, data + !experts);
    add(c, first ? "a_scales" : "b_scales", &x->scales, f.scales, FLOATS, experts ? 2 : 1, scales + !experts);
}

/* Returns N. */
static int64_t add_tokens_and_weights(call *c, fv_grouped_inputs *in, sizes s) {
    const int64_t width = round_up(s.slots % 300, 64);
    add_operand(c, &in->a, format_of(s), 0, s.rows, s.dim);
    add_operand(c, &in->b, format_of(s), s.heads, width, s.dim);
    ADD(in, ends, FV_INT64, s.rows, s.heads);
    return width;
}

static void make_grouped_gemm(call *c, sizes s) {
    fv_grouped_gemm_args *a = &c->args.gemm;
    *a = (fv_grouped_gemm_args){sizeof *a, .activation.kind = FV_SWIGLU};
    const int64_t width = add_tokens_and_weights(c, &a->in, s);
    ADD(a, bias, s.dtype, FLOATS, s.heads, width);
    ADD(a, prob, s.dtype, FLOATS, s.rows);
    ADD(a, out, s.dtype, OUTPUT, s.rows, width / 2);
    ADD(a, pre, s.dtype, OUTPUT, s.rows, width);
    ADD(a, amax, FV_FLOAT32, OUTPUT, s.heads);
}

static void make_grouped_glu_backward(call *c, sizes s) {
    fv_grouped_glu_backward_args *a = &c->args.glu_backward;
    *a = (fv_grouped_glu_backward_args){sizeof *a, .activation.kind = FV_SWIGLU};
    const int64_t width = add_tokens_and_weights(c, &a->in, s);
    ADD(a, pre, s.dtype, FLOATS, s.rows, 2 * width);
    ADD(a, prob, s.dtype, FLOATS, s.rows);
    ADD(a, d_pre, s.dtype, OUTPUT, s.rows, 2 * width);
    ADD(a, d_prob, FV_FLOAT32, OUTPUT, s.rows);
    ADD(a, out, s.dtype, OUTPUT, s.rows, width);
}

/* Here keys are the tokens. */
static void make_grouped_wgrad(call *c, sizes s) {
    fv_grouped_wgrad_args *a = &c->args.wgrad;
    const int64_t tokens = round_up(s.keys, 2), width = round_up(s.slots % 100, 8);
    a->size = sizeof *a;
    add_operand(c, &a->in.a, format_of(s), 0, s.rows, tokens);
    add_operand(c, &a->in.b, format_of(s), 0, width, tokens);
    ADD(&a->in, ends, FV_INT32, tokens, s.heads);
    ADD(a, out, s.dtype, OUTPUT, s.heads, s.rows, width);
}

static void make_quantizer(call *c, sizes s) {
    const bool forward = c->op == QUANTIZE;
    fv_unquantized *plain = forward ? &c->args.quantize.in : &c->args.dequantize.out;
    fv_quantized *coded = forward ? &c->args.quantize.out : &c->args.dequantize.in;
    const format f = format_of(s);
    const int64_t length = round_up(s.keys + 1, 4 * f.block), made = forward ? OUTPUT : FLOATS;
    c->args.size = forward ? sizeof c->args.quantize : sizeof c->args.dequantize;
    plain->hadamard = 1;
    ADD(plain, x, s.dtype, forward ? FLOATS : OUTPUT, 2, s.rows, s.keys);
    ADD(plain, ends, FV_INT64, s.keys, s.heads);
    ADD(coded, data, f.data, made, 2, s.rows, length / f.packing);
    ADD(coded, scales, f.scales, made, 2, round_up(s.rows, 128), length / f.block);
    ADD(coded, global_scale, FV_FLOAT32, made, 2, 1, s.heads);
    if (forward) ADD(&c->args.quantize, padded_ends, FV_INT32, OUTPUT, s.heads);
}

/* x has its rows contiguous, so that a GPU makes both results of one tile. */
static void make_quantize_twice(call *c, sizes s) {
    fv_quantize_twice_args *a = &c->args.quantize_twice;
    const format f = format_of(s);
    const int64_t length = round_up(s.keys + 1, 4 * f.block), width = round_up(s.rows, 2);
    a->size = sizeof *a;
    ADD(&a->in, x, s.dtype, FLOATS, 2, s.rows, s.keys);
    a->in.x.stride[1] = 1, a->in.x.stride[2] = s.rows;
    ADD(&a->in, ends, FV_INT64, s.keys, s.heads);
    ADD(&a->out, data, f.data, OUTPUT, 2, s.rows, length / f.packing);
    ADD(&a->out, scales, f.scales, OUTPUT, 2, round_up(s.rows, 128), length / f.block);
    ADD(&a->out, global_scale, FV_FLOAT32, OUTPUT, 2, 1, s.heads);
    ADD(&a->swapped, data, f.data, OUTPUT, 2, s.keys, width / f.packing);
    ADD(&a->swapped, scales, f.scales, OUTPUT, 2, round_up(s.keys, 128),
        round_up(width, 4 * f.block) / f.block);
    ADD(&a->swapped, global_scale, FV_FLOAT32, OUTPUT, 2, s.keys, 1);
}

void make_call(call *c, operator_id op, sizes s) {
    static void (*const makers[OPERATORS])(call *,
                                           sizes) = {[FORWARD] = make_attention,
                                                     [BACKWARD] = make_attention,
                                                     [INDEXER_TOPK] = make_indexer_topk,
                                                     [INDEXER_SCORES] = make_indexer_scores,
                                                     [TOPK] = make_topk,
                                                     [KEY_RANGES] = make_key_ranges,
                                                     [COMPACT] = make_compact,
                                                     [GROUPED_GEMM] = make_grouped_gemm,
                                                     [GROUPED_GLU_BACKWARD] = make_grouped_glu_backward,
                                                     [GROUPED_WGRAD] = make_grouped_wgrad,
                                                     [QUANTIZE] = make_quantizer,
                                                     [QUANTIZE_TWICE] = make_quantize_twice,
                                                     [DEQUANTIZE] = make_quantizer,
                                                     [COMPRESS] = make_compressor,
                                                     [COMPRESS_BACKWARD] = make_compressor,
                                                     [ENTRY_LAYOUT] = make_entry_layout};
    memset(c, 0, sizeof *c);
    c->op = op;
    seed = 1;
    makers[op](c, s);
}

void free_call(call *c) {
    for (int i = 0; i < c->tensor_count; i++) free_buffer(c->tensors[i].memory);
}
