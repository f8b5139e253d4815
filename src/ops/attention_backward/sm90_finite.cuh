/* Looks for a NaN or an infinity in q, dout and the pools.
 *
 * Tokens that share a block multiply each other's rows by zero, which would spread those. So where there is
 * one, no tokens share. */
#pragma once

#include "gpu/tile/padded.cuh"
#include "ops/attention_backward/sm90_state.cuh"

enum { SEARCH_THREADS = 256, SEARCH_LANES = 8, SEARCH_ROWS = SEARCH_THREADS / SEARCH_LANES };

FV_RULE int64_t searched_rows(const fv_attention_inputs *in) {
    return 2 * in->q.shape[0] * in->q.shape[1] + fv_key_count(in);
}

FV_KERNEL(SEARCH_THREADS, 4) find_nonfinite(FV_PARAMS(backward_params) p) {
    const fv_attention_inputs *in = &p.a.in;
    int64_t row = (int64_t)blockIdx.x * SEARCH_ROWS + threadIdx.x / SEARCH_LANES,
            head = row - fv_key_count(in);
    if (row >= searched_rows(in) || fv_round_is_idle(&p.sums.keys)) return;
    const fv_tensor *t = head >= 0 && head % 2 ? &p.a.dout : &in->q;
    const uint4 *from =
        (const uint4 *)(head < 0 ? fv_key_row(in, (int32_t)row)
                                 : fv_head_row(t, head / 2 / t->shape[1], (int)(head / 2 % t->shape[1])));
    /* An exponent of all ones carries into the sign's place when one is added. */
    uint32_t exponents = t->dtype == FV_FLOAT16 ? 0x7c007c00 : 0x7f807f80, ones = 0x80008000 - exponents,
             carries = 0;
#pragma unroll
    for (int panel = 0; panel <= FV_VALUE_PANELS; panel++) {
        uint32_t vector = panel * SEARCH_LANES + threadIdx.x % SEARCH_LANES;
        uint4 x = 8 * vector < (uint32_t)t->shape[2] ? __ldg(from + vector) : uint4{};
        const uint32_t pairs[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (uint32_t pair : pairs) carries |= (pair & exponents) + ones;
    }
    if (carries & 0x80008000) *p.nonfinite = 1;
}
