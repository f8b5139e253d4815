/* The activations of an expert, and their derivatives. A NaN stays one through every clamp. */
#pragma once

#include "foveal/grouped_gemm.h"
#include "rules/base.h"

enum { FV_GLU_RUN = 32 }; /* the gates, or ups, that are adjacent in either order of columns */

FV_RULE bool fv_is_glu(const fv_activation *f) {
    return f->kind != FV_IDENTITY && f->kind != FV_SQUARED_RELU;
}

/* The column of `pre` that holds the gate of an output column, and how far past it the up lies. */
FV_RULE int64_t fv_gate_column(const fv_activation *f, int64_t column) {
    return f->interleaved ? column + (column & -FV_GLU_RUN) : column;
}
FV_RULE int64_t fv_up_distance(const fv_activation *f, int64_t outputs) {
    return f->interleaved ? (int64_t)FV_GLU_RUN : outputs;
}

typedef struct {
    float value, slope;
} fv_curve;

FV_RULE fv_curve fv_hard_clamp(float x, float low, float high) {
    const fv_curve c = {x < low ? low : x > high ? high : x, x < low || x > high ? 0.0f : 1.0f};
    return c;
}

FV_RULE fv_curve fv_soft_clamp(float x, float limit) {
    const float t = tanhf(x * (1.0f / limit));
    const fv_curve c = {limit * t, 1.0f - t * t};
    return c;
}

typedef struct {
    float value, d_gate, d_up;
} fv_glu_result;

/* A GLU is u * g * sigmoid(argument). */
typedef struct {
    fv_curve g, u, argument;
} fv_glu_terms;

/* `kind` is f->kind, given apart so that a caller's loop may have it as a constant. */
FV_RULE fv_glu_terms fv_glu_terms_of(int32_t kind, const fv_activation *f, float gate, float up) {
    fv_curve g = {gate, 1.0f}, u = {up, 1.0f}, argument = g;
    if (kind == FV_CLAMPED_GLU) {
        g = fv_hard_clamp(gate, f->gate_min, f->gate_max);
        u = fv_hard_clamp(up, f->up_min, f->up_max);
        u.value += f->up_offset;
        argument.value = f->sharpness * g.value;
        argument.slope = f->sharpness * g.slope;
    } else if (kind == FV_SITU_GLU) {
        g = fv_soft_clamp(gate, f->gate_max);
        u = fv_soft_clamp(up, f->up_max);
    }
    const fv_glu_terms terms = {g, u, argument};
    return terms;
}

/* `s` is the sigmoid of the terms' argument. */
FV_RULE fv_glu_result fv_finish_glu(fv_glu_terms t, float s) {
    const float gated = t.g.value * s;
    const fv_glu_result r = {gated * t.u.value,
                             (t.g.slope * s + gated * (1.0f - s) * t.argument.slope) * t.u.value,
                             gated * t.u.slope};
    return r;
}

FV_RULE float fv_squared_relu(const fv_activation *f, float x) {
    float y = x < 0.0f ? 0.0f : x;
    if (f->gate_max > 0.0f) y = fv_soft_clamp(y, f->gate_max).value;
    return y * y;
}
