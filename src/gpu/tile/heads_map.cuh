/* Hopper's copies of the heads of several tokens at once. */
#pragma once

#include "gpu/ptx/tensor_map.cuh"

typedef fv_tensor_map fv_heads_map;

/* Describes a [T,H,D] tensor of 16-bit numbers with dense rows, and at least one of them. */
static inline fv_status fv_map_heads(fv_heads_map *map, const fv_tensor *t, int tile_tokens, int tile_heads) {
    /* An axis of extent 1 may come with any stride. */
    const int64_t row_bytes = 2 * t->shape[2];
    return fv_map_stack(map,
                        {t->data, t->shape[0], t->shape[1], row_bytes,
                         t->shape[0] > 1 ? 2 * t->stride[0] : row_bytes,
                         t->shape[1] > 1 ? 2 * t->stride[1] : row_bytes},
                        tile_heads, tile_tokens);
}

/* Like fv_tile_load, for `tile_heads` rows of each of `tile_tokens` tokens. Whatever lies outside the tensor
 * becomes zeros. */
FV_DEVICE void fv_heads_load(uint32_t to, const fv_heads_map *map, int token, int byte, uint32_t barrier) {
    fv_stack_load(to, map, {token, 0, byte}, barrier);
}
