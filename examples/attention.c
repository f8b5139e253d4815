/* The C API in a page: causal key ranges, selection, attention and its gradient, on the CPU.
 *
 *     cc attention.c $(pkg-config --cflags --libs foveal) && ./a.out
 *
 * For a GPU, pass device memory, the device's index in place of FV_CPU, bfloat16 q and kv, and a stream. */
#include <foveal/foveal.h>
#include <stdio.h>
#include <stdlib.h>

enum { T = 256, H = 8, D = 64, INDEX_HEADS = 4, K = 32 };

static float q[T][H][D], kv[T][D], index_q[T][INDEX_HEADS][FV_INDEX_DIM], index_k[T][FV_INDEX_DIM];
static float weights[T][INDEX_HEADS], out[T][H][D], lse[T][H], dq[T][H][D], dkv[T][D];
static int32_t starts[T], ends[T], indices[T][K], lengths[T];

#define VIEW(array, dtype, ndim, ...) fv_contiguous(array, dtype, FV_CPU, ndim, (int64_t[]){__VA_ARGS__})
#define FLOATS(array, ndim, ...) VIEW(array, FV_FLOAT32, ndim, __VA_ARGS__)
#define INTS(array, ndim, ...) VIEW(array, FV_INT32, ndim, __VA_ARGS__)

static void check(fv_status status) {
    if (status == FV_OK) return;
    (void)fprintf(stderr, "%s\n", fv_last_error());
    exit(EXIT_FAILURE);
}

/* Every operator is called in the same way: plan, bring a workspace, run. */
#define CALL(operation, args)                                                                                \
    do {                                                                                                     \
        fv_plan plan;                                                                                        \
        check(operation##_plan(args, &plan));                                                                \
        void *work = malloc(plan.workspace_bytes);                                                           \
        check(operation(args, work, plan.workspace_bytes, NULL));                                            \
        free(work);                                                                                          \
    } while (0)

static fv_tensor randomised(fv_tensor t) {
    static uint32_t state = 1;
    for (int64_t i = 0; i < t.shape[0] * t.stride[0]; i++) {
        state = state * 1664525u + 1013904223u;
        ((float *)t.data)[i] = (float)state * 0x1p-31f - 1;
    }
    return t;
}

int main(void) {
    /* Two sequences, in which each query sees the keys up to its own. */
    fv_key_ranges_args ranges = {sizeof ranges, .seqlen_q = T / 2, .seqlen_k = T / 2,
                                 .starts = INTS(starts, 1, T), .ends = INTS(ends, 1, T)};
    CALL(fv_key_ranges, &ranges);

    fv_indexer_topk_args selection = {
        sizeof selection,
        .in = {.q = randomised(FLOATS(index_q, 3, T, INDEX_HEADS, FV_INDEX_DIM)),
               .k = randomised(FLOATS(index_k, 2, T, FV_INDEX_DIM)),
               .weights = randomised(FLOATS(weights, 2, T, INDEX_HEADS)),
               .starts = ranges.starts,
               .ends = ranges.ends,
               .scale = 1},
        .out = {.indices = INTS(indices, 2, T, K), .lengths = INTS(lengths, 1, T)}};
    CALL(fv_indexer_topk, &selection);

    fv_attention_inputs in = {.q = randomised(FLOATS(q, 3, T, H, D)),
                              .kv = randomised(FLOATS(kv, 2, T, D)),
                              .indices = selection.out.indices,
                              .lengths = selection.out.lengths,
                              .scale = 0.125f};
    fv_attention_forward_args forward = {sizeof forward, in, .out = FLOATS(out, 3, T, H, D),
                                         .lse = FLOATS(lse, 2, T, H)};
    CALL(fv_attention_forward, &forward);

    /* The loss is half the sum of out's squares, so dout is out. */
    fv_attention_backward_args backward = {.size = sizeof backward,
                                           .in = in,
                                           .out = forward.out,
                                           .lse = forward.lse,
                                           .dout = forward.out,
                                           .dq = FLOATS(dq, 3, T, H, D),
                                           .dkv = FLOATS(dkv, 2, T, D)};
    CALL(fv_attention_backward, &backward);

    printf("query %d chose %d of the keys in [%d, %d), from %d to %d\n", T - 1, lengths[T - 1], starts[T - 1],
           ends[T - 1], indices[T - 1][0], indices[T - 1][K - 1]);
    printf("out %.4f  dq %.4f  dkv %.4f\n", out[T - 1][0][0], dq[T - 1][0][0], dkv[0][0]);
    return EXIT_SUCCESS;
}
