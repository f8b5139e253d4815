/* A thread's slice of a window: how it is read, and merged into the window's softmax. See gpu.cu. */
#pragma once

#include <float.h>

#include "gpu/ptx/address.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/tile/number.cuh"
#include "rules/pooling.h"
#include "rules/softmax.h"

enum { THREADS = 256, CHANNELS = 4 };
/* A slice is two runs of RUN rows. A run lies within one block of tokens, so its rows are evenly spaced. */
enum { RUNS = 2, SHORT_RUN = 1, LONG_RUN = 4 };
static_assert(2 * FV_MAX_RATIO <= THREADS * RUNS * LONG_RUN, "a window must fit in a block");

/* The threads that a multiprocessor has registers for. A block has about THREADS, or more for a long window.
 */
FV_RULE constexpr int resident_threads(bool backward, int type, int run) {
    if (run == SHORT_RUN) return (backward ? 3 : 5) * THREADS;
    return (3 - backward - (type == FV_FLOAT32)) * THREADS;
}

#define KERNEL(backward, type, run)                                                                          \
    FV_KERNEL((run) == SHORT_RUN ? THREADS : resident_threads(backward, type, run),                          \
              (run) == SHORT_RUN ? resident_threads(backward, type, run) / THREADS : 1)

struct params {
    fv_compressor_inputs in;
    fv_tensor entries;                   /* the output, or in the backward its gradient */
    fv_tensor d_values, d_gates, d_bias; /* the backward's */
    float *sums;                         /* [chunks, window rows, d] */
    fv_pool_window window;
    int run, runs;       /* rows in a run, and runs in a block of tokens */
    int slices, windows; /* in a window, and in a thread block */
    int threads;         /* in that block */
    int chunk, chunks;
    int mergers, adders; /* threads that share a channel's slices, and a quad's chunks: powers of two */
    int team;            /* neighbouring lanes that have the same chunk: a power of two */
};

struct alignas(16) quad {
    float at[CHANNELS];
};

struct softmax {
    quad max, sum, dot; /* the sums are of exp(logit - max), and of that times the value */
};

/* A warp's. The arrays for merging follow the last warp's. There are no registers to keep addresses in these,
 * so each step finds them from fv_thread_here. */
template <int RUN>
struct shared {
    quad bias[RUNS * RUN][32];
    fv_pooled_blocks blocks[32];
    fv_pooled found[32];
};

template <int RUN>
FV_RULE constexpr size_t shared_bytes(int threads) {
    return threads / 32 * sizeof(shared<RUN>) + threads * sizeof(softmax);
}

template <int RUN>
FV_DEVICE shared<RUN> *shared_of(uint32_t thread) {
    return (shared<RUN> *)fv_shared_memory() + thread / 32;
}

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

template <bool ONCE, int TYPE>
FV_DEVICE stored<TYPE> load(const stored<TYPE> *from) {
    if constexpr (!ONCE) {
        return *from;
    } else if constexpr (TYPE == FV_FLOAT32) {
        uint4 x = __ldcs((const uint4 *)from);
        return {{x.x, x.y, x.z, x.w}};
    } else {
        uint2 x = __ldcs((const uint2 *)from);
        return {{x.x, x.y}};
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

/* The type is a constant, or each load would wait for the one before. */
template <int TYPE, int RUN>
FV_DEVICE void keep_bias(const params &p, const place &me) {
    fv_tensor bias = p.in.bias;
    bias.dtype = TYPE;
    quad rows[RUNS * RUN];
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
        int first = me.first_row[k / RUN],
            row = min(fv_pool_bias_row(p.window, first) + k % RUN, p.window.ratio - 1);
        int64_t start =
            row * bias.stride[0] + (fv_pool_column(p.window, first) + me.channel) * bias.stride[1];
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) rows[k].at[c] = fv_load_float(&bias, start + c * bias.stride[1]);
    }
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) shared_of<RUN>(threadIdx.x)->bias[k][threadIdx.x % 32] = rows[k];
}

template <int RUN>
FV_DEVICE place start_thread(const params &p) {
    const fv_pool_window w = p.window;
    int slice = (int)threadIdx.x / p.windows, quads = w.width / CHANNELS;
    int window = (int)blockIdx.x * p.windows + (int)threadIdx.x % p.windows;
    place me = {window % quads * CHANNELS, slice < p.slices ? window / quads : p.chunks};
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        int run = slice * RUNS + r, in_block = run % p.runs * RUN;
        me.first_row[r] = run / p.runs * w.ratio + in_block;
        me.rows[r] = me.first_row[r] < w.rows ? min(w.ratio - in_block, RUN) : 0;
    }
    if (p.in.bias.dtype == FV_FLOAT32)
        keep_bias<FV_FLOAT32, RUN>(p, me);
    else if (p.in.bias.dtype == FV_FLOAT16)
        keep_bias<FV_FLOAT16, RUN>(p, me);
    else
        keep_bias<FV_BFLOAT16, RUN>(p, me);
    shared_of<RUN>(threadIdx.x)->blocks[threadIdx.x % 32] = {};
    return me;
}

/* The chunk's entry number `step`. Chunks interleave, so the whole chip reads one stretch of memory at a
 * time. */
FV_DEVICE int64_t entry_of(const params &p, const place &me, int step) {
    return me.chunk < p.chunks ? (int64_t)step * p.chunks + me.chunk : INT32_MAX;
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

/* ONCE keeps the rows from pushing others out of L2. */
template <bool ONCE, int TYPE, int RUN>
FV_DEVICE void load_rows(const params &p, const place &me, slice<TYPE, RUN> &s,
                         stored<TYPE> (&gates)[RUNS * RUN]) {
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
        gates[k] = s.values[k] = {};
        if (!is_live<RUN>(me, s.pooled, k)) continue;
        gates[k] = load<ONCE>(slice_row<TYPE, RUN>(p, p.in.gates, me, s.pooled, k));
        s.values[k] = load<ONCE>(slice_row<TYPE, RUN>(p, p.in.values, me, s.pooled, k));
    }
}

template <bool EXACT>
FV_DEVICE float exponential(float x) {
    return EXACT ? expf(x) : fv_exp2(x * FV_LOG2_E);
}

/* The tokens of the chunk's entry number `step`. A search of the tables is a chain of dependent reads, which
 * short documents need for every entry, so the lanes of a team each find one of the next entries. */
template <int RUN>
FV_DEVICE fv_pooled find_tokens(const params &p, int32_t entry, int step) {
    const uint32_t thread = fv_thread_here();
    shared<RUN> *smem = shared_of<RUN>(thread);
    const int lane = (int)thread % 32, turn = step & (p.team - 1), member = lane & (p.team - 1);
    if (turn == 0) {
        const int64_t entries = p.entries.shape[0];
        const int64_t ahead = entry + (int64_t)member * p.chunks;
        const int32_t mine = entry >= 0 && ahead < entries ? (int32_t)ahead : -1;
        fv_pooled_blocks &blocks = smem->blocks[lane];
        if (mine >= blocks.same_until) blocks = fv_find_blocks(&p.in, entries, mine, true);
        __syncwarp();
        smem->found[lane] = fv_pooled_into(p.window, blocks, mine);
        __syncwarp();
    }
    return smem->found[lane - member + turn];
}

/* Reads the thread's slice of the chunk's entry number `step`, and takes the softmax's terms. */
template <int TYPE, bool BACKWARD, int RUN>
FV_DEVICE slice<TYPE, RUN> read_slice(const params &p, const place &me, int step) {
    int64_t entries = p.entries.shape[0], entry = entry_of(p, me, step);
    slice<TYPE, RUN> s;
    s.entry = entry < entries ? (int32_t)entry : -1;
    s.pooled = find_tokens<RUN>(p, s.entry, step);

    stored<TYPE> gates[RUNS * RUN];
    /* A narrow block shares what L2 fetches with its neighbours. */
    if (!BACKWARD && p.windows >= 64)
        load_rows<true>(p, me, s, gates);
    else
        load_rows<false>(p, me, s, gates);

    const uint32_t thread = fv_thread_here();
    /* A finite maximum keeps the terms zero where all of a slice's logits are -inf. */
    s.own = {{{-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}}, {}, {}};
#pragma unroll
    for (int k = 0; k < RUNS * RUN; k++) {
        quad bias = shared_of<RUN>(thread)->bias[k][thread % 32];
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

/* The whole window's softmax. Between the barriers `mergers` lanes take a channel, and not a slice. */
template <int RUN>
FV_DEVICE softmax merge_slices(const params &p, const softmax &own) {
    if (RUN == SHORT_RUN || p.slices == 1) return own;
    const int thread = (int)fv_thread_here();
    quad *all_max = (quad *)shared_of<RUN>(p.threads), *all_sum = all_max + p.threads,
         *all_dot = all_sum + p.threads;
    __syncthreads(); /* all have read the previous entry's */
    all_max[thread] = own.max;
    all_sum[thread] = own.sum;
    all_dot[thread] = own.dot;
    __syncthreads();
    float *maxima = (float *)all_max, *sums = (float *)all_sum, *dots = (float *)all_dot;
    const int channels = p.windows * CHANNELS, end = p.slices * channels;
    const int member = thread & (p.mergers - 1), stride = p.mergers * channels;
    for (int first = 0; first < channels; first += p.threads) {
        const int c = first + (thread >> (__ffs(p.mergers) - 1)),
                  own_first = c < channels ? c + member * channels : end;
        float max = -FLT_MAX, sum = 0, dot = 0;
#pragma unroll 4
        for (int i = own_first; i < end; i += stride) max = fmaxf(max, maxima[i]);
        for (int step = 1; step < p.mergers; step *= 2) max = fmaxf(max, __shfl_xor_sync(~0u, max, step));
#pragma unroll 4
        for (int i = own_first; i < end; i += stride) {
            float factor = exponential<false>(maxima[i] - max);
            sum = fmaf(sums[i], factor, sum);
            dot = fmaf(dots[i], factor, dot);
        }
        for (int step = 1; step < p.mergers; step *= 2)
            sum += __shfl_xor_sync(~0u, sum, step), dot += __shfl_xor_sync(~0u, dot, step);
        if (own_first < channels) maxima[c] = max, sums[c] = sum, dots[c] = dot;
    }
    __syncthreads();
    int window = thread % p.windows;
    return {all_max[window], all_sum[window], all_dot[window]};
}
