/* The compressor on any GPU. Each input is read once and each gradient written once.
 *
 * A thread holds a slice of a window, 8 rows of 4 channels, and takes it through a chunk of the
 * entries. A window of more than 8 rows has several slices, which are in one block and merge their softmaxes.
 * Windows of one or two rows have slices of two rows, and more blocks.
 *
 * Shared    bias     128 bytes a thread  its own 8 x 4
 *           merging   48                 each slice's maximum, sum and weighted sum; then the window's
 *           finding   24                 the segment that it last searched, and the next entries' tokens
 * Numerics  float32 in a fixed order. A thread sums d_bias over its chunk, and a second kernel over chunks.
 *           With one slice, the backward rounds every step as PyTorch's softmax and its gradient do. */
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

template <int TYPE, int RUN>
KERNEL(false, TYPE, RUN)
compress(FV_PARAMS(params) p) {
    place me = start_thread<RUN>(p);
    for (int step = 0; step < p.chunk; step++) {
        slice<TYPE, RUN> s = read_slice<TYPE, false, RUN>(p, me, step);
        weigh_values(s);
        softmax all = merge_slices<RUN>(p, s.own);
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

/* As many as fit in THREADS while a row's reads stay whole lines. Failing that, enough for whole sectors if
 * the `most` threads of a block allow. */
static int count_windows(int slices, int most) {
    const int usual = THREADS / slices;
    return usual >= 16          ? usual / 16 * 16
           : usual >= 8         ? 8
           : 4 * slices <= most ? 4
           : 2 * slices <= most ? 2
                                : 1;
}

/* Chunks are as many as keep every block on the chip at once. */
static params plan(bool backward, const fv_compressor_inputs &in, const fv_tensor &entries,
                   const fv_device *device) {
    params p = {in, entries};
    p.window = fv_pool_window_of(&in);
    p.run = p.window.rows <= RUNS * SHORT_RUN ? SHORT_RUN : LONG_RUN;
    p.runs = (int)fv_ceil_div(p.window.ratio, p.run);
    p.slices = (int)fv_ceil_div((int64_t)p.runs * (p.window.rows / p.window.ratio), RUNS);
    int resident = resident_threads(backward, in.values.dtype, p.run);
    if (p.run == LONG_RUN)
        resident = (int)fv_min(resident, device->shared_bytes / (int64_t)shared_bytes<LONG_RUN>(32) * 32);
    p.windows = count_windows(p.slices, resident);
    p.threads = (int)fv_round_up((int64_t)p.slices * p.windows, 32);
    const int64_t blocks = (int64_t)(resident / p.threads) * device->processors;
    const int quads = p.window.width / CHANNELS, extents = p.windows | quads | 32;
    p.team = extents & -extents;
    int64_t most_chunks = fv_max(blocks * p.windows / quads, 1);
    p.chunk = (int)fv_max(fv_ceil_div(entries.shape[0], most_chunks), 1);
    p.chunks = (int)fv_ceil_div(entries.shape[0], p.chunk);
    p.mergers = p.adders = 1;
    while (p.mergers < 32 && 2 * p.mergers * p.windows * CHANNELS <= p.threads) p.mergers *= 2;
    while (p.adders < THREADS / 2 && 8 * p.adders < p.chunks) p.adders *= 2;
    return p;
}

template <int TYPE, int RUN>
static fv_status launch_instance(bool backward, const params &p, const fv_call *call) {
    int64_t blocks = fv_ceil_div((int64_t)p.chunks * (p.window.width / CHANNELS), p.windows);
    return fv_launch(backward ? differentiate<TYPE, RUN> : compress<TYPE, RUN>, blocks, p.threads,
                     shared_bytes<RUN>(p.threads), call, p);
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
    return launch(false, plan(false, a->in, a->entries, &call->device), call);
}

static params plan_backward(const void *args, const fv_device *device) {
    const fv_compressor_backward_args *a = (const fv_compressor_backward_args *)args;
    params p = plan(true, a->in, a->d_entries, device);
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
    int64_t blocks = adding_blocks(p) + fv_ceil_div(p.in.values.shape[0], THREADS);
    return fv_launch(finish_gradients, blocks, THREADS, THREADS * sizeof(quad), call, p);
}

FV_IMPL fv_compressor_forward_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, NULL, forward};
FV_IMPL fv_compressor_backward_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, backward_workspace, backward};
