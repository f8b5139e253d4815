/* The softmax and its gradient. A lane is a head, so no sum crosses lanes. */
#pragma once

#include "cpu/vector/rows.h"
#include "rules/softmax.h"

/* exp(x) for x <= 0, within 2 units in the last place. It gives 0 below -70, where the term is lost in any
 * sum and its products would be subnormal, which is slow. */
INLINE floats exp_of_negative(floats x) {
    const float shift = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    floats shifted = multiply_add(x, splat(FV_LOG2_E), splat(shift)), n = shifted - shift;
    const float ln2_high = 0x1.62ep-1f, ln2_low = (float)(0.6931471805599453 - 0x1.62ep-1);
    floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    floats y = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) { y = multiply_add(y, r, splat(taylor[i])); }
    y *= (floats)(((words)shifted + 127) << 23);
    return (floats)((ints)y & ~(x < -70.0f));
}

KERNEL void softmax(fv_block dots, float scale, fv_running_softmax *state) {
    for (int h = 0; h < dots.columns; h += LANES) {
        floats old_max = load(state->max + h), max = old_max, sum = {0};
        for (int n = 0; n < dots.rows; n++) max = larger(load(fv_block_row(dots, n) + h) * scale, max);
        for (int n = 0; n < dots.rows; n++) {
            float *at = fv_block_row(dots, n) + h;
            floats term = exp_of_negative(load(at) * scale - max);
            store(at, term);
            sum += term;
        }
        floats rescale = exp_of_negative(old_max - max);
        store(state->max + h, max);
        store(state->rescale + h, rescale);
        store(state->sum + h, multiply_add(load(state->sum + h), rescale, sum));
    }
}

KERNEL void softmax_gradient(fv_block p, fv_block ds, float scale, int32_t rounding,
                             fv_softmax_gradient *state) {
    for (int h = 0; h < p.columns; h += LANES) {
        floats lse = load(state->lse + h), share = load(state->key_share + h), delta = load(state->delta + h);
        floats sum = {0};
        for (int n = 0; n < p.rows; n++) {
            float *p_at = fv_block_row(p, n) + h, *ds_at = fv_block_row(ds, n) + h;
            /* An lse from another back end may lie a rounding error below a score. */
            floats below = larger((floats){0}, lse - load(p_at) * scale);
            floats probability = exp_of_negative(-below) * share;
            floats gradient = probability * (load(ds_at) - delta);
            store(p_at, probability);
            store(ds_at, gradient);
            sum += rounding == FV_BFLOAT16 ? round_to_bfloat16(gradient) : gradient;
        }
        store(state->ds_sum + h, load(state->ds_sum + h) + sum);
    }
}

KERNEL void record_gradient(fv_block to_p, fv_block to_ds, const int32_t *places, fv_block p, fv_block ds,
                            const float *residual, float scale) {
    for (int n = 0; n < p.rows; n++) {
        for (int h = 0; h < p.columns; h += LANES) {
            floats probability = load(fv_block_row(p, n) + h), gradient = load(fv_block_row(ds, n) + h);
            store(fv_block_row(to_p, places[n]) + h, probability);
            store(fv_block_row(to_ds, places[n]) + h,
                  multiply_add(probability, -load(residual + h), gradient) * scale);
        }
    }
}
