/* Sparse attention forward on Hopper. A thread block stays on its multiprocessor and draws head blocks.
 *
 * Warps     0-3    load q and tiles of 64 keys (sm90_loads.cuh)
 *           4-11   scores and online softmax, a warpgroup for each stage, so that one's softmax runs
 *                  beside the other's product (sm90_scores.cuh)
 *           12-19  out += p * v, 256 columns for each warpgroup; they write a row while the next starts
 *                  (sm90_values.cuh)
 * Shared    q        72 KiB
 *           kv[2]   144 KiB  p replaces a tile's ninth panel, which only the scores need
 *                            out leaves through the stage of its row's last tile
 * Barriers  heads          0-3 -> 4-11, who free it
 *           stage[s].part  0-3 -> 4-11; freed by 12-19
 *           p_full[s]      4-11 -> 12-19 and the other stage's warps: p and the softmax's state are written
 * Shapes    a padded instance pads q and kv with zeros to its D, and writes only the first d_v columns.
 *           Columns past 512 take a launch of their own
 * Numerics  float32 sums in a fixed order, so a row's bits depend on that row alone. */
#include "gpu/head_sums.h"
#include "ops/attention_forward/mass.h"
#include "ops/attention_forward/sm90_loads.cuh"
#include "ops/attention_forward/sm90_scores.cuh"
#include "ops/attention_forward/sm90_trim.cuh"
#include "ops/attention_forward/sm90_values.cuh"

template <int TYPE, int D, int EXTRA, int COLUMNS>
FV_KERNEL(THREADS, 1)
attention_forward_sm90(FV_PARAMS(forward_params) p) {
    forward_shared *sh = (forward_shared *)fv_fixed_shared_memory();
    if (threadIdx.x == 0) {
        fv_pipe_init(&sh->heads, 1, false);
        for (int s = 0; s < STAGES; s++) {
            for (int part = 0; part < PARTS; part++) fv_pipe_init(&sh->stage[s].part[part], 2, part == 0);
            fv_mbarrier_init(fv_shared_address(&sh->p_full[s]), FV_WARPGROUP);
        }
    }
    if (EXTRA == STATISTICS && threadIdx.x < 2 * QUADS) sh->top[threadIdx.x / 2][threadIdx.x % 2] = 0;
    __syncthreads();

    int group = fv_uniform((int)(threadIdx.x / FV_WARPGROUP));
    if (group == 0) {
        fv_registers_release<32>();
        run_loads<D, EXTRA, COLUMNS>(&p, sh);
    } else if (group <= STAGES) {
        fv_registers_release<64>();
        run_scores<TYPE, D, EXTRA>(&p.a, &p.rings, sh, group - 1);
        if (EXTRA == MASS) fv_barrier_arrive(RECORDS_BARRIER, 4 * FV_WARPGROUP);
    } else {
        fv_registers_acquire<160>();
        uint32_t tiles = run_values<TYPE, D, COLUMNS>(&p, sh, group - 1 - STAGES);
        if (EXTRA != MASS) return;
        fv_barrier_sync(RECORDS_BARRIER, 4 * FV_WARPGROUP);
        empty_ring<TYPE>(&p.a.mass, &p.rings, sh->rows, tiles, group % 2);
    }
}

static const char *refusal(const void *args, const fv_device *) {
    const fv_attention_forward_args *a = (const fv_attention_forward_args *)args;
    bool faster = a->in.q.shape[2] > 128 || a->in.q.shape[1] > 32; /* than sm80 */
    return faster ? NULL : "needs D above 128, or over 32 heads";
}

static int64_t head_blocks(const fv_attention_forward_args *a) {
    return a->in.q.shape[0] * fv_blocks_per_token(a->in.q.shape[1]);
}

static bool wants_statistics(const fv_attention_forward_args *a) {
    return fv_present(&a->max_logits) || a->prefix;
}

static forward_params plan(const fv_attention_forward_args *a, const fv_device *device, fv_arena *arena) {
    int32_t grid = (int32_t)fv_min(head_blocks(a), device->processors);
    /* The queue needs a counter only where thread blocks have more than their first head block to do. */
    auto *counter = head_blocks(a) > grid ? (int32_t *)fv_arena_take(arena, sizeof(int32_t)) : NULL;
    bool rings = fv_present(&a->mass) && !wants_statistics(a);
    forward_params p = {
        *a, {counter, grid, (int32_t)head_blocks(a)}, fv_wave_polls(&a->in, device), {}, NULL};
    if (rings) p.rings = take_rings(arena, &a->in, grid);
    const fv_tensor *ids = &a->in.indices;
    if (head_blocks(a) > grid && fv_present(ids) && ids->shape[1] > 2 * FV_TILE_ROWS &&
        !fv_present(&a->in.lengths))
        p.live = (int2 *)fv_arena_take(arena, ids->shape[0] * (int64_t)sizeof(int2));
    return p;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan((const fv_attention_forward_args *)args, device, &arena);
    return arena.used;
}

typedef void (*forward_kernel)(forward_params);

template <int TYPE, int D, int COLUMNS>
static forward_kernel instance_for(const forward_params &p) {
    if (p.rings.size) return attention_forward_sm90<TYPE, D, MASS, COLUMNS>;
    if constexpr (COLUMNS == FV_EXACT)
        if (!wants_statistics(&p.a)) return attention_forward_sm90<TYPE, D, NO_EXTRA, FV_EXACT>;
    return attention_forward_sm90<TYPE, D, STATISTICS, COLUMNS>;
}

template <int TYPE>
static forward_kernel kernel_for(const forward_params &p) {
    int64_t dim = p.a.in.q.shape[2];
    if (dim <= 256) return instance_for<TYPE, 256, FV_PADDED>(p);
    if (dim <= 384) return instance_for<TYPE, 384, FV_PADDED>(p);
    if (!fv_fills_key_stage(&p.a.in, &p.a.out))
        return dim <= 512 ? instance_for<TYPE, 512, FV_PADDED>(p) : instance_for<TYPE, 576, FV_PADDED>(p);
    return dim == 512 ? instance_for<TYPE, 512, FV_EXACT>(p) : instance_for<TYPE, 576, FV_EXACT>(p);
}

static fv_status launch(forward_kernel kernel, forward_params &p, const fv_call *call) {
    const fv_attention_inputs *in = &p.a.in;
    if (p.queue.end == 0) return FV_OK;
    FV_TRY(fv_map_heads(&p.out_map, &p.a.out, 1, BAND_ROWS));
    if (p.live)
        FV_TRY(fv_launch(trim_rows, fv_ceil_div(in->q.shape[0], TRIM_THREADS / 32), TRIM_THREADS, 0, call,
                         trim_params{in->indices, in->kv.shape[0], p.live, p.queue.counter}));
    else if (p.queue.counter)
        FV_TRY(fv_gpu_zero(p.queue.counter, sizeof *p.queue.counter, call));
    return fv_launch(kernel, p.queue.first, THREADS, sizeof(forward_shared), call, p);
}

/* Gives out's columns past FV_VALUE_DIM. */
static fv_status launch_last_columns(forward_params p, const fv_call *call) {
    p.a.out.data = (uint16_t *)p.a.out.data + FV_VALUE_DIM, p.a.out.shape[2] -= FV_VALUE_DIM;
    return launch(p.a.in.q.dtype == FV_FLOAT16
                      ? attention_forward_sm90<FV_FLOAT16, 576, NO_EXTRA, FV_SWAPPED>
                      : attention_forward_sm90<FV_BFLOAT16, 576, NO_EXTRA, FV_SWAPPED>,
                  p, call);
}

static fv_status run(const void *args, const fv_call *call) {
    const auto *a = (const fv_attention_forward_args *)args;
    fv_arena arena = {call->work, 0};
    forward_params p = plan(a, &call->device, &arena);
    if (p.rings.size)
        FV_TRY(fv_gpu_zero(a->mass.data, (size_t)fv_element_count(&a->mass) * sizeof(float), call));
    if (a->out.shape[2] > FV_VALUE_DIM) FV_TRY(launch_last_columns(p, call));
    FV_TRY(launch(a->in.q.dtype == FV_FLOAT16 ? kernel_for<FV_FLOAT16>(p) : kernel_for<FV_BFLOAT16>(p), p,
                  call));
    fv_attention_mass_args mass = fv_mass_after(a);
    return fv_present(&a->mass) && !p.rings.size ? fv_gpu_mass(&mass, call) : FV_OK;
}

FV_IMPL fv_attention_forward_sm90 = {FV_BACKEND_SM90, refusal, workspace, run};
