/* The compressor's backward kernels. See gpu.cu. */
#pragma once

#include "ops/compressor/gpu_slices.cuh"

/* a / b rounded to nearest, given the same of 1 / b. */
FV_DEVICE float divide(float a, float b, float reciprocal) {
    float estimate = __fmul_rn(a, reciprocal);
    return __fmaf_rn(__fmaf_rn(-estimate, b, a), reciprocal, estimate);
}

/* Turns a channel's terms into probabilities, and gives d_entry times the entry. */
template <int TYPE, int RUN>
FV_DEVICE float normalize(const params &p, slice<TYPE, RUN> &s, const softmax &all, float d_entry, int c) {
    float sum = all.sum.at[c], reciprocal = __frcp_rn(sum), delta = 0;
    if (RUN == LONG_RUN && p.slices > 1) {
        float factor = exponential<false>(s.own.max.at[c] - all.max.at[c]) * reciprocal;
#pragma unroll
        for (int k = 0; k < RUNS * RUN; k++) s.terms[k].at[c] *= factor;
        return d_entry * (all.dot.at[c] * reciprocal);
    }
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
        s.terms[k].at[c] = divide(s.terms[k].at[c], sum, reciprocal);
        delta = __fadd_rn(delta, __fmul_rn(d_entry * channel_of(s.values[k], c), s.terms[k].at[c]));
    }
    return delta;
}

template <int TYPE, int RUN>
KERNEL(true, TYPE, RUN)
differentiate(FV_PARAMS(params) p) {
    place me = start_thread<RUN>(p);
    quad d_bias[RUNS * RUN] = {};
    for (int step = 0; step < p.chunk; step++) {
        int64_t entry = fv_min(entry_of(p, me, step), p.entries.shape[0] - 1);
        stored<TYPE> d_entry = *address<TYPE>(p.entries, entry, me.channel);
        slice<TYPE, RUN> s = read_slice<TYPE, true, RUN>(p, me, step);
        if (RUN == LONG_RUN && p.slices > 1) weigh_values(s);
        softmax all = merge_slices<RUN>(p, s.own);
        quad delta;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) delta.at[c] = normalize(p, s, all, channel_of(d_entry, c), c);
#pragma unroll
        for (int k = 0; k < RUNS * RUN; k++) {
            if (!is_live<RUN>(me, s.pooled, k)) continue;
            quad d_value, d_gate;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) {
                float probability = s.terms[k].at[c],
                      dp = channel_of(d_entry, c) * channel_of(s.values[k], c);
                d_value.at[c] = channel_of(d_entry, c) * probability;
                d_gate.at[c] = __fmaf_rn(probability, -delta.at[c], __fmul_rn(dp, probability));
                d_bias[k].at[c] += d_gate.at[c];
            }
            store(slice_row<TYPE, RUN>(p, p.d_values, me, s.pooled, k), d_value);
            store(slice_row<TYPE, RUN>(p, p.d_gates, me, s.pooled, k), d_gate);
        }
    }
    if (me.chunk >= p.chunks) return;
    float *sums = p.sums + (int64_t)me.chunk * p.window.rows * p.window.width + me.channel;
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++)
        if (k % RUN < me.rows[k / RUN])
            *(quad *)(sums + (int64_t)(me.first_row[k / RUN] + k % RUN) * p.window.width) = d_bias[k];
}

FV_DEVICE void add_quad(quad &total, quad part) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) total.at[c] += part.at[c];
}

FV_RULE int adding_blocks(const params &p) {
    return (int)fv_ceil_div(p.window.rows * p.window.width / CHANNELS, THREADS / p.adders);
}

/* A block adds up some consecutive quads of d_bias. */
FV_DEVICE void add_up_bias(const params &p) {
    const fv_pool_window w = p.window;
    const int quads = THREADS / p.adders, thread = (int)threadIdx.x, size = w.rows * w.width;
    const int index = ((int)blockIdx.x * quads + thread % quads) * CHANNELS;
    quad total = {}, *totals = (quad *)fv_shared_memory();
#pragma unroll 8
    for (int64_t chunk = index < size ? thread / quads : p.chunks; chunk < p.chunks; chunk += p.adders)
        add_quad(total, *(const quad *)(p.sums + chunk * size + index));
    for (int half = THREADS / 2; half >= quads; half /= 2) {
        if (thread >= half && thread < 2 * half) totals[thread] = total;
        __syncthreads();
        if (thread < half) add_quad(total, totals[thread + half]);
    }
    int row = index / w.width;
    if (thread < quads && index < size)
        store(
            address<FV_FLOAT32>(p.d_bias, fv_pool_bias_row(w, row), fv_pool_column(w, row) + index % w.width),
            total);
}

/* A warp clears the gradients that no entry gives to 32 tokens. */
FV_DEVICE void clear_unused(const params &p, int32_t first_token, int lane) {
    int32_t token = first_token + lane, bytes = 0, element = fv_dtype_bytes(p.in.values.dtype);
    if (token < p.in.values.shape[0])
        bytes = element *
                fv_unused_columns(p.window, fv_find_blocks(&p.in, p.entries.shape[0], token, false), token);
    for (unsigned left = __ballot_sync(~0u, bytes); left; left &= left - 1) {
        int owner = __ffs((int)left) - 1, end = __shfl_sync(~0u, bytes, owner);
        int64_t start = (first_token + owner) * p.d_values.stride[0] * element;
        for (int at = lane * (int)sizeof(quad); at < end; at += 32 * sizeof(quad))
            *(quad *)((char *)p.d_values.data + start + at) =
                *(quad *)((char *)p.d_gates.data + start + at) = {};
    }
}

FV_KERNEL(THREADS, 1) finish_gradients(FV_PARAMS(params) p) {
    int block = (int)blockIdx.x - adding_blocks(p), lane = (int)threadIdx.x % 32;
    if (block < 0)
        add_up_bias(p);
    else
        clear_unused(p, block * THREADS + (int)threadIdx.x - lane, lane);
}
