/* Makes the tensor maps that sm90_maps.cuh describes. */
#include "ops/grouped_gemm/sm90_maps.cuh"

struct map_params {
    fv_tensor_map patterns[3];
    fv_product product;
    bool wanted[3];
};

/* Its rows start with as many bytes as the tokens before the expert's would have, which no box reads. */
FV_DEVICE void point_at_tokens(fv_tensor_map *map, const fv_operand &x, int bits, fv_span span) {
    if (!span.count || !has_aligned_rows(span.begin, span.count)) return;
    const int32_t skipped = span.begin / 8 * bits, bytes = span.count / 8 * bits;
    fv_set_map_data(map, fv_expert_tokens(&x, true, span.begin, span.count).data - skipped);
    fv_set_map_rows(map, skipped + bytes, bytes);
}

/* For a warp, which has 32 experts. */
FV_DEVICE void make_maps(const map_params &p, int which) {
    const fv_product &q = p.product;
    fv_span span = {};
    int32_t end = 0;
#pragma unroll 1
    for (int first = q.ragged ? 0 : 32 * (int)blockIdx.x; first <= 32 * (int)blockIdx.x; first += 32)
        span = fv_next_experts(q.ends, q.tokens, q.token_step, first, &end);
    if (span.expert >= q.experts) return;
    fv_tensor_map *map = own_map(q, which, span.expert);
    *map = p.patterns[which];
    if (which == OUT_MAP)
        fv_set_map_data(map, fv_expert_data(&q.results.out, &q.results.out_addresses, span.expert));
    else if (q.ragged)
        point_at_tokens(map, which == LEFT_MAP ? q.left : q.right, q.left_layout.bits, span);
    else
        fv_set_map_data(map, fv_expert_data(&q.left.data, &q.addresses.data, span.expert));
    fv_publish_maps();
}

/* It runs beside the kernel before it, which is fv_prepare_window's, but does not end first. So the product
 * need only wait for this one. */
FV_KERNEL(3 * 32, 1) grouped_make_maps(FV_PARAMS(map_params) p) {
    const int which = (int)threadIdx.x / 32;
    fv_admit_next_kernel();
    if (p.wanted[which]) make_maps(p, which);
    fv_await_previous_kernel();
}

fv_status fv_make_own_maps(const fv_product &product, const fv_tensor_map *const (&patterns)[3],
                           const fv_call *call) {
    if (!product.maps) return FV_OK;
    map_params p = {};
    p.product = product;
    for (int which = 0; which < 3; which++) {
        p.wanted[which] = patterns[which] && has_own_maps(&product, which);
        if (p.wanted[which]) p.patterns[which] = *patterns[which];
    }
    return fv_launch_clusters(grouped_make_maps, (int)fv_ceil_div(product.experts, 32), 1, 3 * 32, 0, call,
                              p);
}
