/* Sparse attention.
 *
 * Query t attends, under one softmax, to keys from two pools:
 *
 *     kv          the rows that indices[t] names or, without indices, all in [starts[t], ends[t])
 *     window_kv   the last `window` rows of [window_starts[t], window_ends[t])
 *
 * A slot of indices is live when its position is below lengths[t] and its id is in [0, N). Dead slots have
 * no effect, and a repeated id counts twice. Ranges are clamped to their pool, and fv_key_ranges makes them.
 *
 *     s_n = scale * q[t,h] . key_n        lse = ln sum_n exp(s_n)
 *     out[t,h] = sum_n exp(s_n - logaddexp(lse, sink[h])) * key_n[:d_v]
 *
 * A row with no key has out = 0, lse = -inf and dq = 0, and adds nothing to the other gradients. */
#ifndef FOVEAL_ATTENTION_H
#define FOVEAL_ATTENTION_H

#include "foveal/base.h"

typedef struct {
    fv_tensor q;       /* [T,H,D] rows: bfloat16 or float16; float32 too on the CPU */
    fv_tensor kv;      /* [N,D] rows: q's type; optional if there is a window */
    fv_tensor indices; /* [T,K] int32 or int64; optional */
    fv_tensor lengths; /* [T] int32 or int64, clamped to [0, K]; optional, K by default */
    fv_tensor sink;    /* [H] float32 or 16-bit; optional, -inf by default */
    float scale;       /* usually 1/sqrt(D) */

    fv_tensor starts, ends; /* [T] int32 or int64; only without indices; optional, 0 and N by default */

    fv_tensor window_kv;     /* [Nw,D] rows: q's type; optional */
    fv_tensor window_starts; /* [T] int32 or int64; optional, 0 by default */
    fv_tensor window_ends;   /* [T] int32 or int64; given if and only if window_kv is */
    int64_t window;          /* 1 or more with window_kv, and 0 without */
} fv_attention_inputs;

typedef struct {
    size_t size;
    fv_attention_inputs in;
    fv_tensor out; /* output [T,H,d_v] rows: q's type, d_v <= D */
    fv_tensor lse; /* output [T,H] float32 */
    /* Output [T,K] float32, optional, with indices: each slot's weight in out, added up over the heads, and 0
     * in dead slots. It is the target of the indexer's loss (loss.h). */
    fv_tensor mass;

    /* For FlashMLA's and cuDNN frontend's callers. */
    fv_tensor max_logits; /* output [T,H] float32: the largest s_n, or -inf; optional */
    /* Output [T,H] float32, optional: lse over the first `prefix` slots, or over none if the row's length is
     * less. */
    fv_tensor prefix_lse;
    int64_t prefix;         /* a multiple of 64 with prefix_lse, which takes no window; 0 without */
    int32_t positive_empty; /* nonzero: an lse over no key is +inf. The backward takes either */
} fv_attention_forward_args;

FV_API fv_status fv_attention_forward_plan(const fv_attention_forward_args *args, fv_plan *plan);
FV_API fv_status fv_attention_forward(const fv_attention_forward_args *args, void *work, size_t bytes,
                                      void *stream);

typedef struct {
    size_t size;
    fv_attention_inputs in; /* as given to the forward */
    fv_tensor out;          /* [T,H,d_v] rows, from the forward */
    fv_tensor lse;          /* [T,H] float32, from the forward */
    fv_tensor dout;         /* [T,H,d_v] rows: q's type */
    fv_tensor dq;           /* output [T,H,D] rows: q's type */
    fv_tensor dkv;          /* output [N,D] rows: q's type or float32; always summed in 32 bits or more */
    fv_tensor d_sink;       /* output [H] float32; optional */
    fv_tensor d_window_kv;  /* output [Nw,D] rows, like dkv. Either may be absent where its pool is */
    /* The most workspace to use beyond two float32 copies of each pool and any copies of inputs; 0 means
     * 2 GiB. Less is slower. What one query needs is always taken. */
    size_t scratch_limit;
    int32_t deterministic; /* nonzero: the same bits on every run */
    /* Output [T,K] float32, optional, with indices: the forward's `mass`, to within rounding. The backward
     * has each slot's weight at hand, so a loss that can wait should take its target here. */
    fv_tensor mass;
} fv_attention_backward_args;

FV_API fv_status fv_attention_backward_plan(const fv_attention_backward_args *args, fv_plan *plan);
FV_API fv_status fv_attention_backward(const fv_attention_backward_args *args, void *work, size_t bytes,
                                       void *stream);

#endif
