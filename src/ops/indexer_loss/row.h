/* How both back ends read a row of fv_indexer_loss. */
#pragma once

#include "foveal/loss.h"
#include "rules/divergence.h"
#include "rules/slots.h"

typedef struct {
    float score, mass;
} fv_loss_slot;

/* A dead slot has a score of -inf and no mass, and so no part in any sum. */
FV_RULE fv_loss_slot fv_loss_slot_of(float score, float mass, bool live) {
    fv_loss_slot slot = {live ? score : -INFINITY, live ? mass : 0.0f};
    return slot;
}

/* The float32 p and y do not add up to quite the same, and a mean that the keys share would magnify the
 * `excess`, which is the sum of the row's p - y. So y takes it up. */
FV_RULE float fv_balanced_gradient(float gradient, float mass, fv_row_norms row, float excess) {
    return row.per_mass == 0.0f ? 0.0f : gradient - excess * (mass * row.per_mass);
}

/* How many slots of a row of d_scores are written. */
FV_RULE int32_t fv_gradient_width(const fv_indexer_loss_args *a, int32_t length) {
    if (!fv_present(&a->d_scores)) return 0;
    return a->d_scores.data == a->scores.data ? length : (int32_t)a->d_scores.shape[1];
}
