/* The compressor on any GPU. Each input is read once and each gradient written once.
 *
 * A thread holds a slice of a window, 8 rows of 4 channels, and takes it through a chunk of consecutive
 * entries. A window of more than 8 rows has several slices, which are in one block and merge their softmaxes.
 * Windows of one or two rows have slices of two rows, and more blocks.
 *
 * Shared    bias     32 KiB  each thread's own 8 x 4
 *           merging  12 KiB  each slice's maximum, sum and weighted sum; then the window's
 *           finding   6 KiB  the segment that each thread last searched, and the tokens of the next entries
 * Numerics  float32 in a fixed order. A thread sums d_bias over its chunk, and a second kernel over chunks.
 *           With one slice, the backward rounds every step as PyTorch's softmax and its gradient do. */
#include <float.h>

#include "gpu/ptx/copy.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/tile/number.cuh"
#include "gpu/tile/reduce.cuh"
#include "rules/pooling.h"
#include "rules/softmax.h"

enum { THREADS = 256, WARPS = THREADS / 32, CHANNELS = 4 };
/* A slice is two runs of RUN rows. A run lies within one block of tokens, so its rows are evenly spaced. */
enum { RUNS = 2, SHORT_RUN = 1, LONG_RUN = 4 };
static_assert(2 * FV_MAX_RATIO <= THREADS * RUNS * LONG_RUN, "a window must fit in a block");

/* The blocks that a multiprocessor holds. */
#define FORWARD_BLOCKS(type, run) ((run) == SHORT_RUN ? 5 : (type) == FV_FLOAT32 ? 2 : 3)
#define BACKWARD_BLOCKS(run) ((run) == SHORT_RUN ? 3 : 2)

struct params {
    fv_compressor_inputs in;
    fv_tensor entries;                   /* the output, or in the backward its gradient */
    fv_tensor d_values, d_gates, d_bias; /* the backward's */
    float *sums;                         /* [chunks, window rows, d] */
    fv_pool_window window;
    int run, runs;       /* rows in a run, and runs in a block of tokens */
    int slices, windows; /* in a window, and in a thread block */
    int chunk, chunks;
    int team; /* neighbouring lanes that have the same chunk: a power of two */
};

struct alignas(16) quad {
    float at[CHANNELS];
};

struct softmax {
    quad max, sum, dot; /* the sums are of exp(logit - max), and of that times the value */
};

template <int RUN>
struct shared {
    quad bias[RUNS * RUN][THREADS];
    quad max[THREADS], sum[THREADS], dot[THREADS];
    fv_pooled_blocks blocks[THREADS];
    fv_pooled found[THREADS];
};

/* Four channels as they lie in memory. */
template <int TYPE>
struct alignas(TYPE == FV_FLOAT32 ? 16 : 8) stored {
    uint32_t words[TYPE == FV_FLOAT32 ? 4 : 2];
};

template <int TYPE>
FV_DEVICE stored<TYPE> *address(const fv_tensor &t, int64_t row, int column) {
    return (stored<TYPE> *)((char *)t.data + (row * t.stride[0] + column) * fv_dtype_bytes(TYPE));
}

template <int TYPE>
FV_DEVICE float channel_of(const stored<TYPE> &x, int c) {
    if constexpr (TYPE == FV_FLOAT32) {
        return __uint_as_float(x.words[c]);
    } else {
        float2 pair = fv_unpack<TYPE>(x.words[c / 2]);
        return c % 2 ? pair.y : pair.x;
    }
}

template <int TYPE>
FV_DEVICE void store(stored<TYPE> *to, const quad &x) {
    if constexpr (TYPE == FV_FLOAT32)
        *(quad *)to = x;
    else
        *to = {{fv_pack<TYPE>(x.at[0], x.at[1]), fv_pack<TYPE>(x.at[2], x.at[3])}};
}

/* A thread's part of the work. */
struct place {
    int channel, chunk;              /* a spare thread's chunk is past the last */
    int first_row[RUNS], rows[RUNS]; /* of the window */
};

template <int RUN>
FV_DEVICE place start_thread(const params &p, shared<RUN> *smem) {
    const fv_pool_window w = p.window;
    int slice = (int)threadIdx.x / p.windows, quads = w.width / CHANNELS;
    int window = (int)blockIdx.x * p.windows + (int)threadIdx.x % p.windows;
    place me = {window % quads * CHANNELS, slice < p.slices ? window / quads : p.chunks};
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        int run = slice * RUNS + r, in_block = run % p.runs * RUN;
        me.first_row[r] = run / p.runs * w.ratio + in_block;
        me.rows[r] = me.first_row[r] < w.rows ? min(w.ratio - in_block, RUN) : 0;
        int column = fv_pool_column(w, me.first_row[r]) + me.channel;
#pragma unroll 1
        for (int k = 0; k < RUN; k++) {
            const fv_tensor *bias = &p.in.bias;
            int64_t start = min(in_block + k, w.ratio - 1) * bias->stride[0] + column * bias->stride[1];
            quad row;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) row.at[c] = fv_load_float(bias, start + c * bias->stride[1]);
            smem->bias[r * RUN + k][threadIdx.x] = row;
        }
    }
    smem->blocks[threadIdx.x] = {};
    return me;
}

/* Whether row k of the thread's slice takes part in an entry. */
template <int RUN>
FV_DEVICE bool is_live(const place &me, fv_pooled pooled, int k) {
    return k % RUN < (me.first_row[k / RUN] >= pooled.first_row ? me.rows[k / RUN] : 0);
}

template <int TYPE, int RUN>
FV_DEVICE stored<TYPE> *slice_row(const params &p, const fv_tensor &t, const place &me, fv_pooled pooled,
                                  int k) {
    int first = me.first_row[k / RUN];
    char *run =
        (char *)address<TYPE>(t, pooled.first_token + first, fv_pool_column(p.window, first) + me.channel);
    return (stored<TYPE> *)(run + k % RUN * t.stride[0] * fv_dtype_bytes(TYPE));
}

template <int TYPE, int RUN>
struct slice {
    int32_t entry; /* -1 past the last */
    fv_pooled pooled;
    stored<TYPE> values[RUNS * RUN];
    quad terms[RUNS * RUN]; /* exp(logit - max) */
    softmax own;
};

/* The backward has too few blocks to keep loads in flight while one computes, so it asks for the next entry's
 * rows first. 16 neighbouring threads share a line of each of their 16 rows, and take one each. */
template <int TYPE, int RUN>
FV_DEVICE void prefetch_next(const params &p, const place &me, fv_pooled pooled) {
    int first = threadIdx.x / RUN % RUNS ? me.first_row[1] : me.first_row[0];
    int token = pooled.first_token + p.window.ratio + first + (int)threadIdx.x % RUN;
    const fv_tensor &t = threadIdx.x / (RUNS * RUN) % 2 ? p.in.gates : p.in.values;
    if (first < p.window.rows && token < t.shape[0])
        fv_prefetch(address<TYPE>(t, token, fv_pool_column(p.window, first) + me.channel));
}

template <bool EXACT>
FV_DEVICE float exponential(float x) {
    return EXACT ? expf(x) : fv_exp2(x * FV_LOG2_E);
}

/* The tokens of the chunk's entry number `step`. A search of the tables is a chain of dependent reads, which
 * short documents need for every entry, so the lanes of a team each find one of the next entries. */
template <int RUN>
FV_DEVICE fv_pooled find_tokens(const params &p, shared<RUN> *smem, int32_t entry, int step) {
    const int thread = (int)threadIdx.x, turn = step & (p.team - 1), member = thread & (p.team - 1);
    if (turn == 0) {
        const int64_t entries = p.entries.shape[0];
        const int32_t mine = entry >= 0 && member < (int32_t)entries - entry ? entry + member : -1;
        fv_pooled_blocks &blocks = smem->blocks[thread];
        if (mine >= blocks.same_until) blocks = fv_find_blocks(&p.in, entries, mine, true);
        __syncwarp();
        smem->found[thread] = fv_pooled_into(p.window, blocks, mine);
        __syncwarp();
    }
    return smem->found[thread - member + turn];
}

/* Reads the thread's slice of the chunk's entry number `step`, and takes the softmax's terms. */
template <int TYPE, bool BACKWARD, int RUN>
FV_DEVICE slice<TYPE, RUN> read_slice(const params &p, shared<RUN> *smem, const place &me, int step) {
    int64_t entries = p.entries.shape[0], entry = (int64_t)me.chunk * p.chunk + step;
    slice<TYPE, RUN> s;
    s.entry = entry < entries ? (int32_t)entry : -1;
    s.pooled = find_tokens(p, smem, s.entry, step);

    stored<TYPE> gates[RUNS * RUN];
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
        gates[k] = s.values[k] = {};
        if (!is_live<RUN>(me, s.pooled, k)) continue;
        gates[k] = *slice_row<TYPE, RUN>(p, p.in.gates, me, s.pooled, k);
        s.values[k] = *slice_row<TYPE, RUN>(p, p.in.values, me, s.pooled, k);
    }
    if (BACKWARD && step + 1 < p.chunk) prefetch_next<TYPE, RUN>(p, me, s.pooled);

    /* A finite maximum keeps the terms zero where all of a slice's logits are -inf. */
    s.own = {{{-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}}, {}, {}};
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
        quad bias = smem->bias[k][threadIdx.x];
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            s.terms[k].at[c] =
                is_live<RUN>(me, s.pooled, k) ? channel_of(gates[k], c) + bias.at[c] : -INFINITY;
            s.own.max.at[c] = fmaxf(s.own.max.at[c], s.terms[k].at[c]);
        }
    }
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            float term = s.terms[k].at[c] = exponential<BACKWARD>(s.terms[k].at[c] - s.own.max.at[c]);
            s.own.sum.at[c] = __fadd_rn(s.own.sum.at[c], term);
        }
    }
    return s;
}

template <int TYPE, int RUN>
FV_DEVICE void weigh_values(slice<TYPE, RUN> &s) {
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            s.own.dot.at[c] = fmaf(s.terms[k].at[c], channel_of(s.values[k], c), s.own.dot.at[c]);
    }
}

/* The whole window's softmax. Between the barriers a thread takes a channel, and not a slice. */
template <int RUN>
FV_DEVICE softmax merge_slices(const params &p, shared<RUN> *smem, const softmax &own) {
    if (RUN == SHORT_RUN || p.slices == 1) return own;
    __syncthreads(); /* all have read the previous entry's */
    smem->max[threadIdx.x] = own.max;
    smem->sum[threadIdx.x] = own.sum;
    smem->dot[threadIdx.x] = own.dot;
    __syncthreads();
    float *maxima = (float *)smem->max, *sums = (float *)smem->sum, *dots = (float *)smem->dot;
    const int channels = p.windows * CHANNELS, end = p.slices * channels;
    for (int c = (int)threadIdx.x; c < channels; c += THREADS) {
        float max = -FLT_MAX, sum = 0, dot = 0;
#pragma unroll 4
        for (int i = c; i < end; i += channels) max = fmaxf(max, maxima[i]);
#pragma unroll 4
        for (int i = c; i < end; i += channels) {
            float factor = exponential<false>(maxima[i] - max);
            sum = fmaf(sums[i], factor, sum);
            dot = fmaf(dots[i], factor, dot);
        }
        maxima[c] = max, sums[c] = sum, dots[c] = dot;
    }
    __syncthreads();
    int window = (int)threadIdx.x % p.windows;
    return {smem->max[window], smem->sum[window], smem->dot[window]};
}

template <int TYPE, int RUN>
FV_KERNEL(THREADS, FORWARD_BLOCKS(TYPE, RUN))
compress(FV_PARAMS(params) p) {
    shared<RUN> *smem = (shared<RUN> *)fv_shared_memory();
    place me = start_thread(p, smem);
    for (int step = 0; step < p.chunk; step++) {
        slice<TYPE, RUN> s = read_slice<TYPE, false>(p, smem, me, step);
        weigh_values(s);
        softmax all = merge_slices(p, smem, s.own);
        if (s.entry < 0 || (int)threadIdx.x >= p.windows) continue;
        quad entry;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            entry.at[c] =
                s.pooled.first_row < p.window.rows ? all.dot.at[c] * __frcp_rn(all.sum.at[c]) : 0.0f;
        store(address<TYPE>(p.entries, s.entry, me.channel), entry);
    }
}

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
FV_KERNEL(THREADS, TYPE == FV_FLOAT32 && RUN == LONG_RUN ? 1 : BACKWARD_BLOCKS(RUN))
differentiate(FV_PARAMS(params) p) {
    shared<RUN> *smem = (shared<RUN> *)fv_shared_memory();
    place me = start_thread(p, smem);
    quad d_bias[RUNS * RUN] = {};
    for (int step = 0; step < p.chunk; step++) {
        int64_t entry = fv_min((int64_t)me.chunk * p.chunk + step, p.entries.shape[0] - 1);
        stored<TYPE> d_entry = *address<TYPE>(p.entries, entry, me.channel);
        slice<TYPE, RUN> s = read_slice<TYPE, true>(p, smem, me, step);
        if (RUN == LONG_RUN && p.slices > 1) weigh_values(s);
        softmax all = merge_slices(p, smem, s.own);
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

/* A warp adds up four channels of one row of d_bias. */
FV_DEVICE void add_up_bias(const params &p, int index, int lane) {
    const fv_pool_window w = p.window;
    quad total = {};
#pragma unroll 8
    for (int64_t chunk = lane; chunk < p.chunks; chunk += 32) {
        quad part = *(const quad *)(p.sums + chunk * w.rows * w.width + index);
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) total.at[c] += part.at[c];
    }
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) total.at[c] = fv_lane_sum<32>(total.at[c]);
    int row = index / w.width;
    if (lane == 0)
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
    int warp = (int)blockIdx.x * WARPS + (int)threadIdx.x / 32, lane = (int)threadIdx.x % 32;
    int adders = p.window.rows * p.window.width / CHANNELS;
    if (warp < adders)
        add_up_bias(p, warp * CHANNELS, lane);
    else
        clear_unused(p, (warp - adders) * 32, lane);
}

static int run_of(const fv_compressor_inputs &in) {
    return fv_pool_window_of(&in).rows <= RUNS * SHORT_RUN ? SHORT_RUN : LONG_RUN;
}

/* As many as fit in a block while a row's reads stay whole lines, or else whole sectors. */
static int count_windows(int slices) {
    const int most = THREADS / slices;
    return most >= 16 ? most / 16 * 16 : most >= 4 ? most / 4 * 4 : most >= 2 ? 2 : 1;
}

/* Chunks are as many as keep every block on the chip at once. */
static params plan(const fv_compressor_inputs &in, const fv_tensor &entries, int64_t blocks) {
    params p = {in, entries};
    p.window = fv_pool_window_of(&in);
    p.run = run_of(in);
    p.runs = (int)fv_ceil_div(p.window.ratio, p.run);
    p.slices = (int)fv_ceil_div((int64_t)p.runs * (p.window.rows / p.window.ratio), RUNS);
    p.windows = count_windows(p.slices);
    const int quads = p.window.width / CHANNELS, extents = p.windows | quads | 32;
    p.team = extents & -extents;
    int64_t most_chunks = fv_max(blocks * p.windows / quads, 1);
    p.chunk = (int)fv_max(fv_ceil_div(entries.shape[0], most_chunks), 1);
    p.chunks = (int)fv_ceil_div(entries.shape[0], p.chunk);
    return p;
}

template <int TYPE, int RUN>
static fv_status launch_instance(bool backward, const params &p, const fv_call *call) {
    int64_t blocks = fv_ceil_div((int64_t)p.chunks * (p.window.width / CHANNELS), p.windows);
    return fv_launch(backward ? differentiate<TYPE, RUN> : compress<TYPE, RUN>, blocks, THREADS,
                     sizeof(shared<RUN>), call, p);
}

template <int TYPE>
static fv_status launch_type(bool backward, const params &p, const fv_call *call) {
    return p.run == SHORT_RUN ? launch_instance<TYPE, SHORT_RUN>(backward, p, call)
                              : launch_instance<TYPE, LONG_RUN>(backward, p, call);
}

static fv_status launch(bool backward, const params &p, const fv_call *call) {
    const int32_t dtype = p.in.values.dtype;
    return dtype == FV_FLOAT32   ? launch_type<FV_FLOAT32>(backward, p, call)
           : dtype == FV_FLOAT16 ? launch_type<FV_FLOAT16>(backward, p, call)
                                 : launch_type<FV_BFLOAT16>(backward, p, call);
}

static fv_status forward(const void *args, const fv_call *call) {
    const fv_compressor_forward_args *a = (const fv_compressor_forward_args *)args;
    const int64_t per_processor = FORWARD_BLOCKS(a->in.values.dtype, run_of(a->in));
    return launch(false, plan(a->in, a->entries, per_processor * call->device.processors), call);
}

static params plan_backward(const void *args, const fv_device *device) {
    const fv_compressor_backward_args *a = (const fv_compressor_backward_args *)args;
    params p = plan(a->in, a->d_entries, (int64_t)BACKWARD_BLOCKS(run_of(a->in)) * device->processors);
    p.d_values = a->d_values, p.d_gates = a->d_gates, p.d_bias = a->d_bias;
    return p;
}

static size_t backward_workspace(const void *args, const fv_device *device) {
    params p = plan_backward(args, device);
    return (size_t)(p.chunks * fv_element_count(&p.d_bias)) * sizeof(float);
}

static fv_status backward(const void *args, const fv_call *call) {
    params p = plan_backward(args, &call->device);
    p.sums = (float *)call->work;
    FV_TRY(launch(true, p, call));
    int64_t warps = fv_element_count(&p.d_bias) / CHANNELS + fv_ceil_div(p.in.values.shape[0], 32);
    return fv_launch(finish_gradients, fv_ceil_div(warps, WARPS), THREADS, 0, call, p);
}

FV_IMPL fv_compressor_forward_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, NULL, forward};
FV_IMPL fv_compressor_backward_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, backward_workspace, backward};
