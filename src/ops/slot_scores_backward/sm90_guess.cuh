/* dq needs u = p - y, but a sweep knows p's denominator only at its end. So it keeps two sums, of e - y and
 * of e, where e is p on a guess: that the slots seen so far have as much of p as of y. The second sum then
 * corrects the first. Were it e and y apart, their rounding would swamp the difference once the indexer has
 * learned.
 *
 * A slot that outweighs all that the guess rests on makes a new one, and a row whose guess proves too far off
 * is swept again. Then, and in a row of one tile, e is exact, and the second sum is of what rounding left
 * out.
 *
 * A slot is with two lanes of a quad: one with lanes 0 and 2, and one with 1 and 3. */
#pragma once

#include "gpu/ptx/math.cuh"
#include "ops/slot_scores_backward/gpu_rows.cuh"
#include "rules/divergence.h"
#include "rules/softmax.h"

constexpr float BOOST = 1 << 14;   /* multiplies u before it is rounded to 16 bits */
constexpr float MOST_SHARE = 1.5f; /* of e or y, which BOOST leaves within float16 */
constexpr float MOST_NOISE = 3.0f; /* the variance of the rounding, over that of an exact guess */

/* e = exp(score - top) / exps, and y = mass / masses. */
struct guess {
    float top, exps, masses, per_exps, per_masses;
};

constexpr guess NO_GUESS = {-FLT_MAX, 0, 0, 1, 0}; /* which any live slot outweighs */

/* Sums of u's two kinds as they were rounded, the difference and e, and of their products. The noise is of
 * the differences' squares before any new guess changed them. */
struct moments {
    float d, e, dd, de, ee, noise, slots;
};

/* A thread's share of a token. */
struct running_sums {
    float sums[PANELS * 32]; /* its two rows are one head's two kinds */
    guess g;
    float exps, masses;
    moments m;
};

/* What each warp brings to a sum over the block. */
struct warp_shares {
    float4 guesses[4], moments[4][2];
};

FV_DEVICE float sum_slots(float x) {
#pragma unroll
    for (int step = 1; step < 32; step *= step == 1 ? 4 : 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
}

FV_DEVICE float exp_of(float x) { return fv_exp2(x * FV_LOG2_E); }

/* A dead slot has a score of -inf and no mass. */
struct weighed_slot {
    float score, mass, power;
    uint32_t u; /* both kinds */
};

/* Returns whether the slot outweighs the guess. */
template <int TYPE>
FV_DEVICE bool weigh_slot(weighed_slot *own, const guess &g, bool exact) {
    own->power = exp_of(own->score - g.top);
    float e = own->power * g.per_exps, difference = (e - own->mass * g.per_masses) * BOOST;
    float left_out = difference - fv_unpack<TYPE>(fv_pack<TYPE>(0, difference)).y;
    own->u = fv_pack<TYPE>(difference, exact ? left_out : e * BOOST);
    return e > MOST_SHARE || own->mass > MOST_SHARE * g.masses;
}

template <int TYPE>
FV_DEVICE void count_slot(running_sums *s, const weighed_slot &own) {
    float2 u = fv_unpack<TYPE>(own.u);
    moments *m = &s->m;
    s->exps += own.power, s->masses += own.mass, m->d += u.x, m->e += u.y;
    m->dd += u.x * u.x, m->de += u.x * u.y, m->ee += u.y * u.y, m->noise += u.x * u.x;
    m->slots += own.score != -INFINITY ? 1.0f : 0.0f;
}

/* The guess that the slots counted so far and one more of each thread give. It has a barrier. */
FV_DEVICE guess make_guess(const running_sums *s, float score, float mass, float4 (&shares)[4]) {
    float top = fv_lane_max<32>(fmaxf(s->g.top, score));
    float exps = sum_slots(s->exps * exp_of(s->g.top - top) + exp_of(score - top));
    float masses = sum_slots(s->masses + mass);
    if (fv_lane() == 0) shares[fv_warp_in_group()] = make_float4(top, exps, masses, 0);
    __syncthreads();
    guess g = {fmaxf(fmaxf(shares[0].x, shares[1].x), fmaxf(shares[2].x, shares[3].x))};
#pragma unroll
    for (const auto &warp : shares) g.exps += warp.y * exp_of(warp.x - g.top), g.masses += warp.z;
    g.per_exps = g.exps == 0 ? 0.0f : 1 / g.exps, g.per_masses = fv_per_mass(g.masses);
    return g;
}

/* Makes the sums what they would have been on another guess. */
FV_DEVICE void adopt_guess(running_sums *s, const guess &g) {
    float lower = exp_of(s->g.top - g.top), of_y = s->g.masses * g.per_masses;
    float of_e = lower * s->g.exps * g.per_exps, mix = of_e - of_y;
#pragma unroll
    for (int i = 0; i < PANELS * 16; i++) {
        float *d = &s->sums[i / 2 * 4 + i % 2], *e = d + 2;
        *d = fmaf(mix, *e, of_y * *d), *e *= of_e;
    }
    moments *m = &s->m;
    float de = of_y * m->de + mix * m->ee;
    m->dd = of_y * (of_y * m->dd + mix * m->de) + mix * de, m->de = of_e * de, m->ee *= of_e * of_e;
    m->d = of_y * m->d + mix * m->e, m->e *= of_e, m->noise *= of_y * of_y;
    s->exps *= lower, s->g = g;
}

/* How a sweep has turned out. The sum of u is the first sum plus `correction` times the second, times
 * `factor`. */
struct verdict {
    guess truth;
    float correction, factor;
    bool sound;
};

/* It has a barrier. */
FV_DEVICE verdict judge_sweep(const running_sums *s, bool exact, warp_shares *shares) {
    moments m = s->m;
    float4 first = make_float4(sum_slots(m.d), sum_slots(m.e), sum_slots(m.dd), sum_slots(m.de));
    float4 second = make_float4(sum_slots(m.ee), sum_slots(m.noise), sum_slots(m.slots), 0);
    if (fv_lane() == 0)
        shares->moments[fv_warp_in_group()][0] = first, shares->moments[fv_warp_in_group()][1] = second;
    guess truth = make_guess(s, -INFINITY, 0, shares->guesses);
    m = {};
#pragma unroll
    for (const auto &warp : shares->moments) {
        m.d += warp[0].x, m.e += warp[0].y, m.dd += warp[0].z, m.de += warp[0].w;
        m.ee += warp[1].x, m.noise += warp[1].y, m.slots += warp[1].z;
    }
    /* A lone slot has no loss and no gradient, which rounding must not give it. */
    if (m.slots == 1 && truth.exps == 1) truth.per_masses *= 0;
    /* The rounded gradients add up to zero, as the true ones do, so a mean that the keys share drops out. */
    float correction = exact ? 1.0f : -m.d / m.e;
    bool noisy = m.noise > MOST_NOISE * (m.dd + correction * (2 * m.de + correction * m.ee));
    return {truth, correction, s->g.masses * truth.per_masses / BOOST,
            exact || !noisy || truth.per_masses == 0};
}
