/* The indexer's scorer, Hopper. A block owns 16 queries, or 8 above 32 heads.
 *
 * Warps     four equal warpgroups, each with a quarter of the queries. One multiplies 64 keys by its
 *           queries' heads, waits, and sums over heads, while the other three keep the tensor cores busy.
 *           Heads are laid out so that a thread's columns all belong to one query.
 * Shared    q     up to 128 KiB  the columns of each warpgroup
 *           keys  64 or 96 KiB   a ring of tiles, which all warpgroups read
 *           sums   up to 65 KiB  a step of keys for each query; also the selector's bins
 * Barriers  full[s]              tile s has landed
 *           readers[s]           a counter: the last of the 16 warps to finish with tile s refills it. So no
 *                                warp is set aside for loads, and each of the 16 has 128 registers.
 *           named 1-4            a warpgroup's sums are written, or have been read
 *           named 5-12           teams of two warps
 * Speed     beside the products, a scheduler issues one instruction in two cycles. That binds E4M3.
 * Numerics  f32 sums over heads in an order that depends on their number alone. */
#include "gpu/ptx/copy.cuh"
#include "gpu/ptx/tensor_map.cuh"
#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/gather.cuh"
#include "ops/indexer/gpu.cuh"
#include "ops/indexer/sm90_mxfp8.cuh"

enum { GROUPS = 4, BLOCK_WARPS = 4 * GROUPS, THREADS = 32 * BLOCK_WARPS, PRODUCT_KEYS = 64 };
enum { DEPTH_BYTES = 32 /* of a wgmma */, RING_STEPS = 48 };

/* Longer tiles take fewer instructions. */
FV_RULE constexpr int tile_keys(int type) { return type == FV_FLOAT8_E4M3 ? 4 * PRODUCT_KEYS : PRODUCT_KEYS; }

/* The padding puts the queries that a warp writes together in different banks. */
enum { PADDING = 8 };

struct sm90_params {
    fv_tensor_map keys, samples;
    index_job job;
    /* The descriptor of each step in depth of each 64 keys in the ring. It takes one instruction to load, and
     * two to make. */
    uint64_t steps[RING_STEPS];
};

/* HEADS is the number of heads, rounded up. */
template <int TYPE, int HEADS>
struct scorer {
    /* A query has as many warps in its team as lanes in each four. */
    static constexpr int WARPS = HEADS > 32 ? 2 : 1, QUERIES = BLOCK_WARPS / WARPS;
    static constexpr int LANE_HEADS = HEADS / WARPS, COLUMNS = 4 * LANE_HEADS;
    static constexpr int PANELS = TYPE == FV_FLOAT8_E4M3 ? 1 : 2;
    static constexpr int STAGES = PANELS == 1 ? 3 : 4, TILE_KEYS = tile_keys(TYPE);
    static constexpr int KEY_PANEL_BYTES = TILE_KEYS * FV_PANEL_ROW_BYTES,
                         TILE_BYTES = PANELS * KEY_PANEL_BYTES;
    static constexpr int Q_PANEL_BYTES = COLUMNS * FV_PANEL_ROW_BYTES;

    /* Where there is room, a query's two lanes store their sums apart, and spare a shuffle. */
    static constexpr int SHARES = PANELS == 1 ? WARPS : 1,
                         SHARE_SUMS = WARPS * FV_WARP_STEP + WARPS / SHARES * PADDING;

    struct memory {
        char keys[STAGES][TILE_BYTES]; /* comes first, so that the host knows its address */
        char q[GROUPS][PANELS][Q_PANEL_BYTES];
        float sums[QUERIES][SHARES * SHARE_SUMS];
        uint64_t full[STAGES];
        uint32_t readers[STAGES], words[QUERIES][2 * WARPS];
        int next;
    };
    static_assert(sizeof(memory) <= 227 * 1024, "too much shared memory");

    const sm90_params *params;
    memory *shared;
    int warp, query, lead;
    fv_team<WARPS> team;
    uint32_t stage, parity; /* of the next tile */
    uint32_t first_sum;     /* the thread's, in bytes from the block's */
    float weights[LANE_HEADS];
};

template <int TYPE, int HEADS>
FV_DEVICE void scorer_sync(const scorer<TYPE, HEADS> &e) {
    fv_barrier_sync(1 + e.warp / 4, 128);
}

template <int TYPE, int HEADS>
FV_DEVICE void scorer_load_queries(scorer<TYPE, HEADS> &e, const fv_indexer_inputs &in, int64_t first_row) {
    using E = scorer<TYPE, HEADS>;
    int group = e.warp / 4, column = (int)threadIdx.x % 128;
    float *weights = e.shared->sums[group * E::QUERIES / GROUPS];
    if (column < E::COLUMNS) {
        /* Lane l holds columns 8 * j + 2 * (l % 4) + c, as its head 2 * j + c. */
        int lane = column / 2 % 4, own = column / 8 * 2 + column % 2;
        int64_t row = first_row + (4 * group + lane) / E::WARPS, head = lane % E::WARPS * E::LANE_HEADS + own;
        bool live = row < in.q.shape[0] && head < in.q.shape[1];
        const char *from = (const char *)in.q.data;
        if (live) from += (row * in.q.stride[0] + head * in.q.stride[1]) * fv_dtype_bytes(TYPE);
        /* Eight lanes copy a column, so that they read whole lines. */
        static_assert(E::COLUMNS % 32 == 0, "whole warps must get here");
        uint32_t live_lanes = __ballot_sync(FV_ALL_LANES, live);
#pragma unroll 1
        for (int owner = column % 32 / 8; owner < 32; owner += 4) {
            auto *source = (const char *)__shfl_sync(FV_ALL_LANES, (uintptr_t)from, owner);
#pragma unroll
            for (int panel = 0; panel < E::PANELS; panel++)
                fv_copy_async(fv_shared_address(e.shared->q[group][panel]) +
                                  fv_swizzle(column / 32 * 32 + owner, column % 8),
                              source + panel * FV_PANEL_ROW_BYTES + column % 8 * FV_CHUNK_BYTES,
                              live_lanes >> owner & 1);
        }
        weights[4 * own + lane] = live ? head_weight(in, row, head) : 0.0f;
    }
    fv_copy_commit();
    fv_copy_wait<0>();
    fv_fence_async_shared();
    scorer_sync(e);
#pragma unroll
    for (int own = 0; own < E::LANE_HEADS; own++) e.weights[own] = weights[4 * own + column % 4];
}

template <int TYPE, int HEADS>
FV_DEVICE void load_tile(const scorer<TYPE, HEADS> &e, const index_sweep &sweep, int key, uint32_t stage) {
    using E = scorer<TYPE, HEADS>;
    uint32_t full = fv_shared_address(&e.shared->full[stage]);
    fv_mbarrier_arrive_expect(full, E::TILE_BYTES);
#pragma unroll
    for (int panel = 0; panel < E::PANELS; panel++)
        fv_tile_load(fv_shared_address(e.shared->keys[stage]) + panel * E::KEY_PANEL_BYTES,
                     sweep.sampled ? &e.params->samples : &e.params->keys, key, panel * FV_PANEL_ROW_BYTES,
                     full);
}

template <int TYPE, int HEADS>
FV_DEVICE void scorer_begin(scorer<TYPE, HEADS> &e, const index_sweep &sweep) {
    int key = sweep.first + e.warp * e.TILE_KEYS;
    if (threadIdx.x % 32 == 0 && e.warp < e.STAGES && key < sweep.end)
        load_tile(e, sweep, key, (e.stage + e.warp) % e.STAGES);
}

/* This warp is done with the tile at `key`. */
template <int TYPE, int HEADS>
FV_DEVICE void release_tile(scorer<TYPE, HEADS> &e, const index_sweep &sweep, int key) {
    int ahead = key + e.STAGES * e.TILE_KEYS;
    if (threadIdx.x % 32 == 0 && atomicInc(&e.shared->readers[e.stage], BLOCK_WARPS - 1) == BLOCK_WARPS - 1 &&
        ahead < sweep.end)
        load_tile(e, sweep, ahead, e.stage);
    __syncwarp();
    if (++e.stage == e.STAGES) e.stage = 0, e.parity ^= 1;
}

template <int TYPE, int HEADS, int COUNT>
FV_DEVICE void multiply(float (&dots)[COUNT], const uint64_t *keys, uint64_t q) {
    using E = scorer<TYPE, HEADS>;
    fv_wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4 * E::PANELS; i++)
        fv_wgmma<TYPE, E::COLUMNS, false, false>(
            dots, keys[i], fv_descriptor_advance(q, i / 4 * E::Q_PANEL_BYTES + i % 4 * DEPTH_BYTES), i > 0);
    fv_wgmma_commit();
    fv_wgmma_wait<0>();
    fv_wgmma_pin(dots);
}

template <int TYPE, int HEADS>
FV_DEVICE void scorer_step(scorer<TYPE, HEADS> &e, const index_sweep &sweep, int base) {
    using E = scorer<TYPE, HEADS>;
    int lane = (int)threadIdx.x % 32, group = e.warp / 4;
    int heads = (int)e.params->job.in.q.shape[1] - lane % E::WARPS * E::LANE_HEADS;
    uint64_t q = fv_descriptor(fv_shared_address(e.shared->q[group]));
    int end = min(base + E::WARPS * FV_WARP_STEP, sweep.end), key = max(base, sweep.first);
    float *to = (float *)((char *)e.shared->sums + e.first_sum) + (key - base);
#pragma unroll 1
    for (; key < end; key += E::TILE_KEYS, to += E::TILE_KEYS) {
        const uint64_t *keys = e.params->steps + e.stage * (E::TILE_BYTES / (PRODUCT_KEYS * DEPTH_BYTES));
        fv_mbarrier_wait(fv_shared_address(&e.shared->full[e.stage]), e.parity);
#pragma unroll
        for (int first = 0; first < E::TILE_KEYS; first += PRODUCT_KEYS) {
            float dots[E::COLUMNS / 2];
            multiply<TYPE, HEADS>(dots, keys + first / PRODUCT_KEYS * 4, q);
            float2 sums = sum_heads<TYPE>(dots, e.weights, heads);
            if constexpr (E::SHARES == E::WARPS)
                to[first] = sums.x, to[first + 8] = sums.y;
            else
                to[first] = fv_sum_lane_pair(sums);
        }
        release_tile(e, sweep, key);
    }
}

template <int TYPE, int HEADS>
FV_KERNEL(THREADS, 1)
index_sm90(FV_PARAMS(sm90_params) p) {
    using E = scorer<TYPE, HEADS>;
    E e;
    e.params = &p;
    e.shared = (typename E::memory *)fv_fixed_shared_memory();
    /* The shuffle tells the compiler that the lanes agree. */
    e.warp = __shfl_sync(FV_ALL_LANES, (int)threadIdx.x / 32, 0);
    e.query = e.warp / E::WARPS;
    e.team = {(int)threadIdx.x % (32 * E::WARPS), e.shared->sums[e.query], 1 + GROUPS + e.query,
              e.shared->words[e.query], 0};
    /* The warpgroups' steps are staggered, so that they do not all leave the tensor cores at once. */
    e.lead = e.warp / 4 * (E::WARPS * FV_WARP_STEP / GROUPS) / E::TILE_KEYS * E::TILE_KEYS;
    e.stage = e.parity = 0;
    int lane = (int)threadIdx.x % 32;
    e.first_sum = fv_kept((e.warp / 4 * 4 + lane % 4) / E::WARPS * sizeof *e.shared->sums +
                          sizeof(float) * (e.warp % 4 * 16 + lane / 4 +
                                           lane % E::WARPS * (E::SHARES == 1 ? 8 : E::SHARE_SUMS)));
    if (threadIdx.x < E::STAGES) {
        fv_mbarrier_init(fv_shared_address(&e.shared->full[threadIdx.x]), 1);
        e.shared->readers[threadIdx.x] = 0;
        fv_fence_async_shared();
    }
    __syncthreads();
    index_items(p.job, e, &e.shared->next);
}

static index_shape shape_for(const fv_indexer_inputs *in) {
    int warps = in->q.shape[1] > 32 ? 2 : 1;
    return {BLOCK_WARPS / warps, warps};
}

template <int TYPE, int HEADS>
static fv_status launch_heads(const sm90_params &p, int blocks, const fv_call *call) {
    return fv_launch(index_sm90<TYPE, HEADS>, blocks, THREADS, sizeof(typename scorer<TYPE, HEADS>::memory),
                     call, p);
}

template <int TYPE>
static fv_status launch_type(const sm90_params &p, int blocks, const fv_call *call) {
    int64_t heads = p.job.in.q.shape[1];
    if (heads <= 16) return launch_heads<TYPE, 16>(p, blocks, call);
    if (heads <= 24) return launch_heads<TYPE, 24>(p, blocks, call);
    if (heads <= 32) return launch_heads<TYPE, 32>(p, blocks, call);
    if (heads <= 48) return launch_heads<TYPE, 48>(p, blocks, call);
    return launch_heads<TYPE, 64>(p, blocks, call);
}

static fv_status launch_job(const index_job &job, int blocks, const fv_call *call) {
    sm90_params p = {};
    p.job = job;
    for (int i = 0; i < RING_STEPS; i++)
        p.steps[i] = fv_descriptor(FV_RESERVED_SHARED + i / 4 * PRODUCT_KEYS * FV_PANEL_ROW_BYTES +
                                   i % 4 * DEPTH_BYTES);
    const fv_tensor &k = job.in.k;
    if (k.shape[0] > 0) {
        int bytes = fv_dtype_bytes(k.dtype), row_bytes = FV_INDEX_DIM * bytes;
        int64_t stride = k.shape[0] > 1 ? k.stride[0] * bytes : row_bytes;
        FV_TRY(fv_map_rows(&p.keys, k.data, k.shape[0], row_bytes, stride, tile_keys(k.dtype)));
        FV_TRY(fv_map_rows(&p.samples, k.data, fv_ceil_div(k.shape[0], FV_SAMPLE_STRIDE), row_bytes,
                           stride * FV_SAMPLE_STRIDE, tile_keys(k.dtype)));
    }
    if (k.dtype == FV_FLOAT8_E4M3) return launch_type<FV_FLOAT8_E4M3>(p, blocks, call);
    if (k.dtype == FV_FLOAT16) return launch_type<FV_FLOAT16>(p, blocks, call);
    return launch_type<FV_BFLOAT16>(p, blocks, call);
}

FV_IMPL fv_indexer_scores_sm90 = {FV_BACKEND_SM90, any_refusal, any_workspace<false>, run_any<false>};
FV_IMPL fv_indexer_topk_sm90 = {FV_BACKEND_SM90, any_refusal, any_workspace<true>, run_any<true>};
