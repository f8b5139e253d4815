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
#include "ops/compressor/gpu_gradients.cuh"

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
