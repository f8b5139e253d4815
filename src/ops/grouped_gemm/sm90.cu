/* The kernel that sm90.cuh describes, its tensor maps and its launch. */
#include "ops/grouped_gemm/sm90_draw.cuh"
#include "ops/grouped_gemm/sm90_feed.cuh"
#include "ops/grouped_gemm/sm90_multiply.cuh"

/* A warp sets up one barrier at a time, so each takes a few. */
FV_DEVICE void set_up_barriers(control *c, bool packed, bool plain) {
    const int i = fv_uniform((int)threadIdx.x / 32), stage = i - RING;
    static_assert(RING + STAGES == THREADS / 32, "a warp for each");
    if (fv_lane() == 0) {
        if (stage >= 0)
            init(&c->fetched[stage], 1), init(&c->copied[stage], 32 + packed),
                init(&c->empty[stage], 8 * release_arrivals(packed));
        else
            init(&c->ticket[i], 1), init(&c->ready[i], 1), init(&c->started[i], 1);
        if (plain && i < 2) init(&c->stagings[i].full, FV_WARPGROUP), init(&c->stagings[i].empty, 32);
        if (!plain && i < STAGES) init(&c->finished[i], 2 * FV_WARPGROUP);
        if (i == 2) init(&c->wanted, 1), init(&c->noted, 32);
    }
    fv_fence_async_shared();
}

template <int BITS, bool PLAIN>
FV_KERNEL(THREADS, 1)
grouped_product_sm90(FV_PARAMS(sm90_params) p) {
    if constexpr (BITS < 16)
        if (p.product.expands_beside) expand_beside<BITS>(p);
    set_up_barriers(&shared<BITS>()->c, BITS < 16, PLAIN);
    fv_cluster_sync();
    const int warp = fv_uniform((int)threadIdx.x / 32);
    if (warp < 8) {
        fv_registers_acquire<224>();
        multiply_tiles<BITS, PLAIN>(p, warp / 4);
    } else {
        fv_registers_release<56>();
        if (warp == 8) fetch_tiles<BITS, PLAIN>(p);
        const int storers = p.only_mapped ? 2 : 1;
        if (warp == 9) copy_tiles<BITS, PLAIN>(p);
        if (warp == 10) draw_tiles<PLAIN>(p, &shared<BITS>()->c);
        if (PLAIN && (warp == 11 || (warp == 9 && storers == 2))) store_tiles<BITS>(p, warp == 9, storers);
        if (!PLAIN && warp == 11 && p.in_pieces) store_pieces<BITS>(p);
    }
    fv_cluster_sync();
}

static fv_status map_operands(sm90_params *p) {
    const fv_product &q = p->product;
    const fv_layout &left = q.left_layout, &right = q.right_layout;
    if (!left.transposed || !left.ups)
        FV_TRY(map_tensor(&p->left_map, &p->left_mapped, tensor_to_map(q, LEFT_MAP), left_box_rows(&q),
                          q.wgrad));
    if (fv_is_packed(&q))
        return fv_map_stack(&p->right_map,
                            {q.expanded, fv_stage_count(q.depth), q.count, FV_PANEL_ROW_BYTES, right.advance,
                             FV_PANEL_ROW_BYTES},
                            FV_TILE_ROWS);
    FV_TRY(map_tensor(&p->right_map, &p->right_mapped, tensor_to_map(q, RIGHT_MAP), FV_TILE_ROWS, q.wgrad));
    p->only_mapped = p->left_mapped && p->right_mapped && (!q.wgrad || (left.transposed && right.transposed));
    return FV_OK;
}

/* A map cannot repeat one row of the GLU's input for every token. */
static bool leaves_in_pieces(const fv_product &p) {
    const fv_results &r = p.results;
    if (fv_max(p.left_layout.rows, p.wgrad ? p.right_layout.rows : 0) >= FV_MAX_EXTENT / 4) return false;
    if (p.wgrad) return r.out.dtype == FV_FLOAT32;
    for (const fv_tensor *t : {&r.out, &r.pre, &r.d_pre})
        if (fv_present(t) && t->dtype != FV_BFLOAT16) return false;
    if (fv_present(&r.pre) && r.pre.shape[0] > 1 && r.pre.stride[0] == 0) return false;
    return !fv_present(&r.bias) && (r.activation.kind == FV_SWIGLU || r.activation.kind == FV_CLAMPED_GLU);
}

static fv_status map_pieces(sm90_params *p) {
    const fv_results &r = p->product.results;
    const fv_tensor out = tensor_to_map(p->product, OUT_MAP);
    if (p->product.wgrad)
        return fv_map_floats(&p->out_map,
                             {out.data, out.shape[0], out.shape[1], 4 * out.shape[2],
                              4 * out.shape[1] * out.shape[2], 4 * out.shape[2]},
                             FV_TILE_ROWS);
    const int parts = r.activation.interleaved ? 1 : 2;
    for (int side = 0; side < 2; side++) {
        FV_TRY(map_tokens(&p->pre_maps[side], r.pre, !fv_present(&r.d_pre), parts, side % parts));
        FV_TRY(map_tokens(&p->d_pre_maps[side], r.d_pre, true, parts, side % parts));
    }
    return map_tokens(&p->out_map, r.out);
}

/* A multiprocessor stores 32 bytes a clock, and so expands a row of the right operand in about the time that
 * it multiplies it by 180 left ones. The rest keeps the expansion ahead. */
enum { EXPANSION_ROWS = 200 };

/* With less work than this for each cluster, those that start late cost more than they save. */
enum { LEAST_ROUNDS_BESIDE = 6, LEAST_STAGES_BESIDE = 300 };

static void plan_expansion(sm90_params *p, int clusters) {
    fv_product &q = p->product;
    if (!fv_is_packed(&q) || q.packed_layout.transposed) return;
    const int64_t across = fv_tickets_across(&q, CLUSTER), down = fv_right_tiles(&q);
    const int64_t rounds = across * down * (q.wgrad ? q.experts : 1) / clusters;
    const int32_t depth = q.wgrad ? q.depth / q.experts : q.depth;
    if (rounds < LEAST_ROUNDS_BESIDE || rounds * fv_stage_count(depth) < LEAST_STAGES_BESIDE ||
        depth <= FV_SHALLOW_DEPTH)
        return;
    q.expands_beside = true;
    p->expanders = (int32_t)fv_ceil_div((int64_t)clusters * EXPANSION_ROWS,
                                        (int64_t)q.left_layout.rows + EXPANSION_ROWS);
    p->early_spans = (int32_t)(q.wgrad ? fv_ceil_div(clusters, across * down)
                                       : fv_round_up(fv_ceil_div(clusters, across), FV_TALLEST_BAND));
}

template <int BITS>
static fv_status launch(const sm90_params &p, int clusters, const fv_call *call) {
    return fv_launch_clusters(is_plain(p.product.results) ? grouped_product_sm90<BITS, true>
                                                          : grouped_product_sm90<BITS, false>,
                              clusters, CLUSTER, THREADS, sizeof(shared_layout<BITS>), call, p);
}

static fv_status multiply_window(const fv_product &product, const fv_call *call) {
    const fv_results &r = product.results;
    const int clusters =
        (int)fv_min(fv_max(call->device.processors / CLUSTER, 1), 2 * fv_most_tickets(&product, CLUSTER));
    if (!clusters) return fv_prepare_window(product, call);
    bool done;
    FV_TRY(fv_multiply_directly(product, clusters, call, &done));
    if (done) return FV_OK;
    sm90_params p = {};
    p.product = product;
    p.product.clears_beside = true;
    p.in_pieces = leaves_in_pieces(product);
    plan_expansion(&p, clusters);
    FV_TRY(map_operands(&p));
    if (p.in_pieces) FV_TRY(map_pieces(&p));
    if (is_plain(r))
        FV_TRY(map_tensor(&p.out_map, &p.out_mapped, tensor_to_map(product, OUT_MAP), FV_TILE_ROWS, false));

    FV_TRY(fv_prepare_window(p.product, call));
    FV_TRY(fv_make_own_maps(product,
                            {p.left_mapped ? &p.left_map : NULL, p.right_mapped ? &p.right_map : NULL,
                             p.in_pieces || p.out_mapped ? &p.out_map : NULL},
                            call));
    const int bits = product.left_layout.bits;
    return (bits == 16 ? launch<16> : bits == 8 ? launch<8> : launch<4>)(p, clusters, call);
}

FV_GROUPED_IMPL(fv_grouped_gemm_sm90, FV_BACKEND_SM90, fv_gemm_product, multiply_window);
FV_GROUPED_IMPL(fv_grouped_glu_backward_sm90, FV_BACKEND_SM90, fv_glu_backward_product, multiply_window);
FV_GROUPED_IMPL(fv_grouped_wgrad_sm90, FV_BACKEND_SM90, fv_wgrad_product, multiply_window);
