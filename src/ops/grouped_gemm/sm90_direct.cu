/* The kernel that sm90_direct.cuh describes, the products that it takes, and its launch. */
#include "ops/grouped_gemm/sm90_direct_feed.cuh"
#include "ops/grouped_gemm/sm90_direct_multiply.cuh"
#include "ops/grouped_gemm/sm90_direct_tiles.cuh"

/* For the third warpgroup, while the others list the experts. */
template <int KIND>
FV_DEVICE void set_up(const direct_params &p, int warp) {
    direct_shared *s = shared();
    const int i = fv_lane();
    if (warp == 8 && i == 0) fv_prefetch_map(&p.left_map), fv_prefetch_map(&p.out_map);
    if (warp == 8 && i < right_map_count(KIND)) fv_prefetch_map(&p.right_maps[i]);
    if (warp == 9 && i < SLOTS) init(&s->fetched[i], 2), init(&s->empty[i], 8 * CLUSTER);
    if (warp == 10 && i < RING) init(&s->ticket[i], 1);
    if (warp == 11 && i <= RING) init(i < RING ? &s->ready[i] : &s->wanted, 1);
    fv_fence_async_shared();
}

template <int KIND>
FV_KERNEL(THREADS, 1)
grouped_direct_sm90(FV_PARAMS(direct_params) p) {
    const int warp = fv_uniform((int)threadIdx.x / 32);
    if (warp < 8)
        list_experts<KIND>(p, warp);
    else
        set_up<KIND>(p, warp);
    __syncthreads();
    fv_cluster_meet();
    if (warp < 8) {
        fv_registers_acquire<232>();
        multiply_tiles<KIND>(p, warp);
    } else {
        fv_registers_release<40>();
        if (warp == 8) fetch_tiles<KIND, true>(p);
        if (warp == 9) fetch_tiles<KIND, false>(p);
        if (warp == 10) draw_tiles<KIND>(p);
        if (warp == 11 && KIND != WGRAD)
            fv_clear_rows_from(p.out, last_end(p), 32 * (int)blockIdx.x + fv_lane(), 32 * (int)gridDim.x);
    }
}

struct counter_params {
    int32_t *drawn;
};

/* The product starts beside it. */
FV_KERNEL(32, 1) grouped_zero_counter(FV_PARAMS(counter_params) p) {
    fv_admit_next_kernel();
    *p.drawn = 0;
}

static bool is_direct(const fv_product &q) {
    const fv_results &r = q.results;
    for (const fv_tensor *t : {&q.addresses.data, &r.out_addresses, &r.row_scale, &r.prob, &r.amax,
                               &q.left.global_scale, &q.right.global_scale})
        if (fv_present(t)) return false;
    return !fv_is_packed(&q) && is_plain(r) && r.out.dtype == FV_BFLOAT16 && q.experts <= MOST_EXPERTS &&
           q.left_layout.rows < FV_MAX_EXTENT / 2 &&
           (!q.wgrad || (q.left_layout.transposed && q.right_layout.transposed));
}

static fv_status map_tensors(direct_params *p, const fv_product &q, bool *mapped) {
    FV_TRY(map_tensor(&p->left_map, mapped, q.left.data, FV_TILE_ROWS, q.wgrad, true));
    for (int i = 0; *mapped && i < right_map_count(q.wgrad ? WGRAD : FORWARD); i++)
        FV_TRY(map_tensor(&p->right_maps[i], mapped, q.right.data, FV_TILE_ROWS - i * TOKEN_STEP, q.wgrad,
                          !q.wgrad));
    if (!*mapped) return FV_OK;
    if (q.wgrad) return map_tensor(&p->out_map, mapped, p->out, WARP_ROWS, false);
    return map_tokens(&p->out_map, p->out);
}

fv_status fv_multiply_directly(const fv_product &q, int clusters, const fv_call *call, bool *done) {
    *done = is_direct(q);
    if (!*done) return FV_OK;
    direct_params p = {};
    p.left_rows = q.left_layout.rows, p.right_rows = q.right_layout.rows, p.depth = q.depth;
    p.paired_stages = !q.left_layout.transposed && has_paired_rows(q.left.data);
    p.drawn = &q.queue->drawn;
    p.ends = q.ends, p.out = q.results.out;
    FV_TRY(map_tensors(&p, q, done));
    if (!*done) return FV_OK;
    FV_TRY(fv_launch(grouped_zero_counter, 1, 1, 0, call, counter_params{p.drawn}));
    const auto kernel = q.wgrad                    ? grouped_direct_sm90<WGRAD>
                        : q.left_layout.transposed ? grouped_direct_sm90<DGRAD>
                                                   : grouped_direct_sm90<FORWARD>;
    return fv_launch_clusters(kernel, clusters, CLUSTER, THREADS, sizeof(direct_shared), call, p);
}
