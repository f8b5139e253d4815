/* Checks of the argument groups that several operators share. */
#pragma once

#include "core/check.h"
#include "foveal/attention.h"
#include "foveal/loss.h"
#include "foveal/selection.h"

/* Turns an absent pool, or its gradient, into one of no rows, so that back ends have no special case. */
void fv_default_to_no_rows(fv_tensor *pool, const fv_tensor *q);

/* Names the axes T, H, D, N, Nw and, with indices, K. */
void fv_check_attention_inputs(fv_check *check, fv_attention_inputs *in);

/* The same for an operator that takes ranges of keys alone. */
void fv_check_dense_attention(fv_check *check, fv_attention_inputs *in);

/* The forward's results, as its own outputs (FV_OUTPUT) or as another operator's inputs. Names d_v. */
void fv_check_attention_results(fv_check *check, const fv_attention_inputs *in, fv_tensor *out,
                                fv_tensor *lse, unsigned flags);

void fv_check_mass(fv_check *check, const fv_attention_inputs *in, fv_tensor *mass);

/* Names the axes T, Hi, Di and N. */
void fv_check_indexer_inputs(fv_check *check, fv_indexer_inputs *in);

/* Names the axes T, Hi, Di, N and K. */
void fv_check_slot_inputs(fv_check *check, fv_slot_inputs *in);
void fv_check_slot_gradients(fv_check *check, const fv_slot_inputs *in, fv_tensor *factors, fv_tensor *dq,
                             fv_tensor *dk, fv_tensor *d_weights);

/* The indexer's three tensors beside an attention's, as index_q, index_k and weights. */
void fv_check_index_tensors(fv_check *check, fv_tensor *q, fv_tensor *k, fv_tensor *weights);

/* The dense loss's gradients for them. */
void fv_check_indexer_gradients(fv_check *check, const fv_tensor *q, fv_tensor *dq, fv_tensor *dk,
                                fv_tensor *d_weights);

void fv_check_selection(fv_check *check, fv_selection *out);
