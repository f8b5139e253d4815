/* The indexer's scorer, for any chip since Ampere. A block owns 8 queries.
 *
 * Warps     8 equal ones. Each keeps one query's heads in registers, and is that query's team. All of them
 *           copy the tiles of 64 keys, and all read each tile.
 * Shared    ring      48 KiB  three tiles as they lie in memory; 24 KiB in E4M3
 *           expanded  32 KiB  E4M3 only: two tiles in bfloat16, with any block scales multiplied in
 *           sums      16 KiB  a step of keys for each query; also the selector's bins
 * Barriers  one of the whole block for each tile: it has landed, and all are done with the one before
 * Numerics  f32 sums over heads in an order that depends on their number alone. */
#include "gpu/ptx/copy.cuh"
#include "gpu/ptx/matrix.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/tile/swizzle.cuh"
#include "ops/indexer/gpu.cuh"
#include "ops/indexer/gpu_expand.cuh"

enum { BLOCK_WARPS = 8, THREADS = 32 * BLOCK_WARPS, TILE_KEYS = 64, STAGES = 3 };
enum { PANEL_BYTES = TILE_KEYS * FV_PANEL_ROW_BYTES, DEPTH_STEPS = FV_INDEX_DIM / 16 };

/* HEADS is the number of heads, rounded up. */
template <int TYPE, int HEADS>
struct scorer {
    static constexpr int SHARES = 1;
    static constexpr int WARPS = 1, QUERIES = BLOCK_WARPS, lead = 0;
    static constexpr bool EXPAND = TYPE == FV_FLOAT8_E4M3;
    static constexpr int PANELS = EXPAND ? 1 : 2, PRODUCT_TYPE = EXPAND ? (int)FV_BFLOAT16 : TYPE;

    struct memory {
        char ring[STAGES][PANELS * PANEL_BYTES];
        char expanded[2][EXPAND ? 2 * PANEL_BYTES : FV_CHUNK_BYTES];
        float sums[QUERIES][FV_WARP_STEP];
        int next;
    };
    static_assert(sizeof(memory) <= 99 * 1024, "too much shared memory");

    const fv_indexer_inputs *in;
    memory *shared;
    int query;
    fv_team<WARPS> team;
    float *sums;
    uint32_t q[HEADS / 8][DEPTH_STEPS][2];
    float weights[HEADS / 4];
    uint32_t scales[2]; /* E4M3 only: of the chunks that this thread expands next */
};

template <int TYPE, int HEADS>
FV_DEVICE void scorer_sync(const scorer<TYPE, HEADS> &) {
    __syncwarp();
}

template <int TYPE, int HEADS>
FV_DEVICE void scorer_load_queries(scorer<TYPE, HEADS> &e, const fv_indexer_inputs &in, int64_t first_row) {
    int lane = e.team.thread;
    int64_t row = first_row + e.query, heads = row < in.q.shape[0] ? in.q.shape[1] : 0;
#pragma unroll
    for (int j = 0; j < HEADS / 8; j++) {
        int head = 8 * j + lane / 4;
        int64_t pairs = (row * in.q.stride[0] + head * in.q.stride[1]) / 2 + lane % 4;
#pragma unroll
        for (int i = 0; i < 2 * DEPTH_STEPS; i++) {
            uint32_t &pair = e.q[j][i / 2][i % 2];
            if constexpr (TYPE == FV_FLOAT8_E4M3)
                pair = head < heads ? expand_pair(((const uint16_t *)in.q.data)[pairs + 4 * i],
                                                  fv_index_scale(&in.q_block_scale, row, head, 8 * i))
                                    : 0;
            else
                pair = head < heads ? ((const uint32_t *)in.q.data)[pairs + 4 * i] : 0;
        }
    }
    __syncwarp();
    for (int head = lane; head < HEADS; head += 32)
        e.sums[head] = head < heads ? head_weight(in, row, head) : 0;
    __syncwarp();
#pragma unroll
    for (int own = 0; own < HEADS / 4; own++) e.weights[own] = e.sums[own / 2 * 8 + lane % 4 * 2 + own % 2];
}

/* A thread moves the same chunk of two rows of each panel. */
FV_DEVICE int own_row(int i) { return (int)threadIdx.x / 8 + i * THREADS / 8; }
FV_DEVICE int own_chunk() { return (int)threadIdx.x % 8; }

/* Commits a group of copies even past the sweep's end, so that waits can count groups. */
template <int TYPE, int HEADS>
FV_DEVICE void load_tile(const scorer<TYPE, HEADS> &e, const index_sweep &sweep, int tile) {
    const fv_tensor &k = e.in->k;
    int first = sweep.first + tile * TILE_KEYS;
    int64_t stride = k.stride[0] * fv_dtype_bytes(TYPE) * (sweep.sampled ? FV_SAMPLE_STRIDE : 1);
    uint32_t to = fv_shared_address(e.shared->ring[tile % STAGES]);
#pragma unroll
    for (int i = 0; i < 2 && first < sweep.end; i++) {
        int key = first + own_row(i);
        const char *from =
            (const char *)k.data + min(key, sweep.end - 1) * stride + own_chunk() * FV_CHUNK_BYTES;
#pragma unroll
        for (int panel = 0; panel < e.PANELS; panel++)
            fv_copy_async(to + panel * PANEL_BYTES + fv_swizzle(own_row(i), own_chunk()),
                          from + panel * FV_PANEL_ROW_BYTES, key < sweep.end);
    }
    fv_copy_commit();
}

template <int TYPE, int HEADS>
FV_DEVICE void load_scales(scorer<TYPE, HEADS> &e, const index_sweep &sweep, int tile) {
#pragma unroll
    for (int i = 0; i < 2 && e.EXPAND; i++) {
        int64_t key = min(sweep.first + tile * TILE_KEYS + own_row(i), sweep.end - 1);
        e.scales[i] = fv_index_scale(&e.in->k_block_scale, key * (sweep.sampled ? FV_SAMPLE_STRIDE : 1), 0,
                                     own_chunk() * FV_CHUNK_BYTES);
    }
}

/* Expands the chunks that this thread copied, so it needs no barrier first. */
FV_DEVICE void expand_tile(char *to, const char *from, const uint32_t (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = own_row(i), chunk = own_chunk();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint2 eight = ((const uint2 *)(from + fv_swizzle(row, chunk)))[half];
            *(uint4 *)(to + chunk / 4 * PANEL_BYTES + fv_swizzle(row, chunk % 4 * 2 + half)) =
                expand_eight(eight, scales[i]);
        }
    }
}

template <int TYPE, int HEADS>
FV_DEVICE void scorer_begin(scorer<TYPE, HEADS> &e, const index_sweep &sweep) {
    for (int tile = 0; tile < STAGES - 1; tile++) load_tile(e, sweep, tile);
    load_scales(e, sweep, 0);
}

/* Sums 16 keys of a tile, from number `first`, over the heads. */
template <int TYPE, int HEADS>
FV_DEVICE void score_keys(const scorer<TYPE, HEADS> &e, uint32_t tile, int first, float *sums) {
    int lane = e.team.thread;
    float products[HEADS / 8][4] = {}, dots[HEADS / 2];
#pragma unroll
    for (int i = 0; i < DEPTH_STEPS; i++) {
        uint32_t keys[4];
        fv_load_matrices<false>(keys, tile + i / 4 * PANEL_BYTES +
                                          fv_swizzle(first + lane % 16, i % 4 * 2 + lane / 16));
#pragma unroll
        for (int j = 0; j < HEADS / 8; j++)
            fv_mma<scorer<TYPE, HEADS>::PRODUCT_TYPE>(products[j], keys, e.q[j][i][0], e.q[j][i][1]);
    }
    memcpy(dots, products, sizeof dots);
    int heads = (int)e.in->q.shape[1];
    int own_heads = heads / 8 * 2 + min(max(heads % 8 - lane % 4 * 2, 0), 2);
    float sum = fv_sum_lane_pair(sum_heads<scorer<TYPE, HEADS>::PRODUCT_TYPE>(dots, e.weights, own_heads));
    sum += __shfl_xor_sync(FV_ALL_LANES, sum, 2);
    if (lane % 4 < 2) sums[first + lane / 4 + lane % 2 * 8] = sum;
}

template <int TYPE, int HEADS>
FV_DEVICE void scorer_step(scorer<TYPE, HEADS> &e, const index_sweep &sweep, int base) {
#pragma unroll 1
    for (int key = base; key < min(base + FV_WARP_STEP, sweep.end); key += TILE_KEYS) {
        int tile = (key - sweep.first) / TILE_KEYS;
        char *keys = e.shared->ring[tile % STAGES];
        fv_copy_wait<STAGES - 2>();
        if constexpr (TYPE == FV_FLOAT8_E4M3) {
            expand_tile(e.shared->expanded[tile % 2], keys, e.scales);
            keys = e.shared->expanded[tile % 2];
        }
        __syncthreads();
        load_tile(e, sweep, tile + STAGES - 1);
        load_scales(e, sweep, tile + 1);
#pragma unroll
        for (int first = 0; first < TILE_KEYS; first += 16)
            score_keys(e, fv_shared_address(keys), first, e.sums + (key - base));
    }
}

template <int TYPE, int HEADS>
FV_KERNEL(THREADS, 1)
index_sm80(FV_PARAMS(index_job) job) {
    scorer<TYPE, HEADS> e;
    e.in = &job.in;
    e.shared = (typename scorer<TYPE, HEADS>::memory *)fv_shared_memory();
    e.query = (int)threadIdx.x / 32;
    e.sums = e.shared->sums[e.query];
    e.team = {(int)threadIdx.x % 32, e.sums};
    index_items(job, e, &e.shared->next);
}

static index_shape shape_for(const fv_indexer_inputs *) { return {BLOCK_WARPS, 1}; }

template <int TYPE, int HEADS>
static fv_status launch_heads(const index_job &job, int blocks, const fv_call *call) {
    return fv_launch(index_sm80<TYPE, HEADS>, blocks, THREADS, sizeof(typename scorer<TYPE, HEADS>::memory),
                     call, job);
}

template <int TYPE>
static fv_status launch_type(const index_job &job, int blocks, const fv_call *call) {
    int64_t heads = job.in.q.shape[1];
    if (heads <= 16) return launch_heads<TYPE, 16>(job, blocks, call);
    if (heads <= 32) return launch_heads<TYPE, 32>(job, blocks, call);
    return launch_heads<TYPE, 64>(job, blocks, call);
}

static fv_status launch_job(const index_job &job, int blocks, const fv_call *call) {
    if (job.in.k.dtype == FV_FLOAT8_E4M3) return launch_type<FV_FLOAT8_E4M3>(job, blocks, call);
    if (job.in.k.dtype == FV_FLOAT16) return launch_type<FV_FLOAT16>(job, blocks, call);
    return launch_type<FV_BFLOAT16>(job, blocks, call);
}

FV_IMPL fv_indexer_scores_sm80 = {FV_BACKEND_SM80, NULL, scores_workspace, run_scores};
FV_IMPL fv_indexer_topk_sm80 = {
    FV_BACKEND_SM80, NULL,
    [](const void *args, const fv_device *device) { return topk_workspace(args, device, MOST_BYTES); },
    [](const void *args, const fv_call *call) { return run_topk(args, call, MOST_BYTES); }};
