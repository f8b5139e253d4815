/* A matrix that is given by its address, or is ragged, has a tensor map for each expert, made on the device.
 * Boxes have the same places in it as in a map of the whole tensor, but for their matrix, which is 0. */
#pragma once

#include "gpu/ptx/map_edits.cuh"
#include "ops/grouped_gemm/sm90_base.cuh"

enum { LEFT_MAP, RIGHT_MAP, OUT_MAP };

static_assert(3 * sizeof(fv_tensor_map) <= FV_EXPERT_MAP_BYTES, "the workspace has no room for them");

FV_RULE bool is_ragged(const fv_product *p, const fv_layout *layout) {
    return p->ragged && !layout->transposed;
}

FV_RULE bool has_own_maps(const fv_product *p, int which) {
    if (which == OUT_MAP) return fv_present(&p->results.out_addresses);
    if (which == RIGHT_MAP) return is_ragged(p, &p->right_layout) && !fv_is_packed(p);
    return is_ragged(p, &p->left_layout) || fv_present(&p->addresses.data);
}

/* Whether the rows of an expert's ragged matrices lie on 16-byte boundaries. */
FV_RULE bool has_aligned_rows(int32_t begin, int32_t tokens) { return (begin | tokens) % 8 == 0; }

FV_DEVICE fv_tensor_map *own_map(const fv_product &p, int which, int expert) {
    return (fv_tensor_map *)(p.maps + (int64_t)expert * FV_EXPERT_MAP_BYTES) + which;
}

FV_DEVICE const fv_tensor_map *map_of(const fv_product &p, int which, int expert,
                                      const fv_tensor_map *common) {
    return has_own_maps(&p, which) && expert >= 0 ? own_map(p, which, expert) : common;
}

/* Where in its map an expert's weights or their gradient are. */
FV_RULE int matrix_of(const fv_product *p, int which, int expert) {
    return has_own_maps(p, which) ? 0 : expert;
}

/* For one thread, before the block's first copy for an expert. */
FV_DEVICE void acquire_own_maps(const fv_product &p, int expert) {
#pragma unroll
    for (int which = 0; which < 3; which++)
        if (has_own_maps(&p, which))
            fv_acquire_map(own_map(p, which, expert)), fv_prefetch_map(own_map(p, which, expert));
}

/* What the host is to map. A pattern for the experts' own maps has a stand-in for what the device sets. */
static inline fv_tensor tensor_to_map(const fv_product &p, int which) {
    fv_tensor t = which == OUT_MAP ? p.results.out : which == RIGHT_MAP ? p.right.data : p.left.data;
    if (has_own_maps(&p, which) && t.ndim == 3) t.data = p.maps, t.shape[0] = 1;
    if (has_own_maps(&p, which) && t.ndim == 2) t.stride[0] = FV_CHUNK_BYTES;
    return t;
}

/* Follows fv_prepare_window. A pattern is NULL if its matrices are not mapped. */
fv_status fv_make_own_maps(const fv_product &p, const fv_tensor_map *const (&patterns)[3],
                           const fv_call *call);
