/* The sparse indexer loss, which teaches the indexer to rank a row's slots as the attention weighs them.
 *
 * Over the live slots n of row t:
 *
 *     mass[n]  = sum_h exp(s[h,n] - logaddexp(lse[h], sink[h]))       the attention's weights (attention.h)
 *     score[n] = scale * sum_h weights[t,h] * relu(q[t,h] . k[id_n])
 *     y = mass / sum_n mass[n]        p = softmax(score)        loss[t] = sum_n y[n] * (ln y[n] - ln p[n])
 *
 * A row with no live slot, or no mass, has no loss and no gradient. The steps are separate operators:
 *
 *     mass         fv_attention_forward or fv_attention_backward gives it, or fv_attention_mass from the
 *                  forward's lse. Ranks that each have some of the heads add theirs up.
 *     scores       fv_indexer_topk gives them, or fv_slot_scores from any ids.
 *     loss         fv_indexer_loss, which also gives the scores' gradient.
 *     gradients    fv_slot_scores_backward.
 *
 * fv_indexer_loss_backward is the last three at once. */
#ifndef FOVEAL_LOSS_H
#define FOVEAL_LOSS_H

#include "foveal/attention.h"

typedef struct {
    size_t size;
    fv_attention_inputs in; /* with indices. A window is not read: its weight is in lse */
    fv_tensor lse;          /* [T,H] float32. A head whose lse is infinite has no mass */
    fv_tensor mass;         /* output [T,K] float32; 0 in dead slots */
} fv_attention_mass_args;

FV_API fv_status fv_attention_mass_plan(const fv_attention_mass_args *args, fv_plan *plan);
FV_API fv_status fv_attention_mass(const fv_attention_mass_args *args, void *work, size_t bytes,
                                   void *stream);

/* The indexer, on the keys that each row's slots name. */
typedef struct {
    fv_tensor q;       /* [T,Hi,128] rows: bfloat16 or float16; float32 too on the CPU */
    fv_tensor k;       /* [N,128] rows: q's type */
    fv_tensor weights; /* [T,Hi] float32 or 16-bit */
    fv_tensor indices; /* [T,K] int32 or int64 */
    fv_tensor lengths; /* [T] int32 or int64, clamped to [0, K]; optional, K by default */
    float scale;       /* usually 1 */
} fv_slot_inputs;

typedef struct {
    size_t size;
    fv_slot_inputs in;
    fv_tensor scores; /* output [T,K] float32; -inf in dead slots */
} fv_slot_scores_args;

FV_API fv_status fv_slot_scores_plan(const fv_slot_scores_args *args, fv_plan *plan);
FV_API fv_status fv_slot_scores(const fv_slot_scores_args *args, void *work, size_t bytes, void *stream);

typedef struct {
    size_t size;
    fv_tensor scores;  /* [T,K] float32 */
    fv_tensor mass;    /* [T,K] float32, not negative */
    fv_tensor indices; /* [T,K] int32 or int64; optional: without it, only lengths make slots dead */
    fv_tensor lengths; /* [T] int32 or int64, clamped to [0, K]; optional, K by default */
    int64_t keys;      /* N, with indices */
    fv_tensor loss;    /* output [T] float32 */
    fv_tensor total;   /* output [1] float32: the sum of loss, taken in a fixed order; optional */
    /* Output [T,K] float32, optional: d loss[t] / d scores, which is p - y, and 0 in dead slots. It may be
     * `scores` itself, and then slots past a row's length keep what they hold. */
    fv_tensor d_scores;
} fv_indexer_loss_args;

FV_API fv_status fv_indexer_loss_plan(const fv_indexer_loss_args *args, fv_plan *plan);
FV_API fv_status fv_indexer_loss(const fv_indexer_loss_args *args, void *work, size_t bytes, void *stream);

/* The gradients of  sum_t factors[t] * sum_n d_scores[t,n] * score[t,n]  over the live slots. A row whose
 * factor is 0, or whose live slots' d_scores all are, adds nothing, whatever its q and weights hold. */
typedef struct {
    size_t size;
    fv_slot_inputs in;
    fv_tensor d_scores;    /* [T,K] float32 */
    fv_tensor factors;     /* [T] float32; optional, 1 by default. A stride of 0 gives all rows one */
    fv_tensor dq;          /* output [T,Hi,128] rows: q's type */
    fv_tensor dk;          /* output [N,128] rows: q's type or float32; always summed in 32 bits or more */
    fv_tensor d_weights;   /* output [T,Hi] float32 or 16-bit */
    int32_t deterministic; /* nonzero: the same bits on every run */
} fv_slot_scores_backward_args;

FV_API fv_status fv_slot_scores_backward_plan(const fv_slot_scores_backward_args *args, fv_plan *plan);
FV_API fv_status fv_slot_scores_backward(const fv_slot_scores_backward_args *args, void *work, size_t bytes,
                                         void *stream);

/* Each row's loss, and the gradients of  sum_t factors[t] * loss[t].  Hopper gathers the keys once for both.
 */
typedef struct {
    size_t size;
    fv_slot_inputs in;
    fv_tensor mass;    /* [T,K] float32, not negative */
    fv_tensor factors; /* this and the next four are those of fv_slot_scores_backward_args */
    fv_tensor dq, dk, d_weights;
    int32_t deterministic;
    fv_tensor loss; /* output [T] float32 */
} fv_indexer_loss_backward_args;

FV_API fv_status fv_indexer_loss_backward_plan(const fv_indexer_loss_backward_args *args, fv_plan *plan);
FV_API fv_status fv_indexer_loss_backward(const fv_indexer_loss_backward_args *args, void *work, size_t bytes,
                                          void *stream);

#endif
