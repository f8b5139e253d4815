/* What Hopper's two kernels share: sm90_direct.cu for the usual products in bfloat16, and sm90.cu for all. */
#pragma once

#include "gpu/tile/pair.cuh"
#include "ops/grouped_gemm/gpu.cuh"

/* Two blocks form a cluster. Two warpgroups of each multiply, and the third serves them. */
enum { CLUSTER = 2, THREADS = 3 * FV_WARPGROUP };

FV_DEVICE int cluster_rank() { return (int)(blockIdx.x % CLUSTER); }
FV_DEVICE int cluster_count() { return (int)(gridDim.x / CLUSTER); }

FV_DEVICE void init(uint64_t *barrier, int arrivals) {
    fv_mbarrier_init(fv_shared_address(barrier), arrivals);
}

FV_DEVICE void await(const uint64_t *barrier, uint32_t parity) {
    fv_mbarrier_wait(fv_shared_address(barrier), parity);
}

FV_DEVICE void sync_group(int group) { fv_barrier_sync(1 + group, FV_WARPGROUP); }

/* A ticket drawn early could wait behind a long tile while other clusters have nothing to do. */
enum { DRAW_AHEAD_STAGES = 6 };

/* The bytes from one step of 16 values to the next. */
FV_RULE uint32_t step_bytes(bool transposed) { return transposed ? 16 * FV_PANEL_ROW_BYTES : 32; }

/* Whether each row is made of whole pairs of cache lines. Loads of other rows lose by bringing in a pair. */
static inline bool has_paired_rows(const fv_tensor &t) {
    const int64_t pitch = fv_dtype_bytes(t.dtype) * t.stride[t.ndim - (fv_is_transposed(&t) ? 1 : 2)];
    return ((uintptr_t)t.data | (uintptr_t)pitch) % (2 * FV_PANEL_ROW_BYTES) == 0;
}

/* Maps the last two or three axes of a tensor, if its layout allows. `by_token`, a transposed one has a
 * matrix of 64 tokens starting at each token, so that a box can stop at any. */
static inline fv_status map_tensor(fv_tensor_map *map, bool *mapped, const fv_tensor &t, int tile_rows,
                                   bool by_token, bool may_pair = false) {
    const int inner = t.ndim - (fv_is_transposed(&t) ? 2 : 1), outer = 2 * t.ndim - 3 - inner;
    const int size = fv_dtype_bytes(t.dtype);
    const int tile_bytes = fv_is_transposed(&t) ? (int)FV_PANEL_ROW_BYTES
                                                : FV_STAGE_DEPTH * size / fv_values_per_element(t.dtype);
    const bool stacked = t.ndim == 3 && t.shape[0] > 1;
    fv_stack s = {t.data,
                  stacked ? t.shape[0] : 1,
                  t.shape[outer],
                  size * t.shape[inner],
                  size * t.stride[stacked ? 0 : outer],
                  size * t.stride[outer],
                  may_pair && has_paired_rows(t)};
    if (by_token && fv_is_transposed(&t)) s.matrices = s.rows, s.rows = FV_STAGE_DEPTH;
    *mapped = fv_element_count(&t) > 0 && ((uintptr_t)s.data | s.matrix_stride | s.row_stride) % 16 == 0 &&
              fv_min(s.matrix_stride, s.row_stride) > 0 && fv_max(s.matrix_stride, s.row_stride) >> 40 == 0 &&
              t.shape[inner] < FV_MAX_EXTENT / 2;
    return *mapped ? fv_map_stack(map, s, tile_rows, 1, tile_bytes) : FV_OK;
}

/* Part `index` of the columns of bfloat16 rows, in `parts`. A result's map has a matrix of the 64 rows before
 * each one, so that a box can stop at any token. No box has a row before the first, but a load through such a
 * map can fault all the same. */
static inline fv_status map_tokens(fv_tensor_map *map, const fv_tensor &t, bool result = true, int parts = 1,
                                   int index = 0) {
    if (!fv_present(&t)) return FV_OK;
    const int64_t bytes = 2 * t.shape[1] / parts, pitch = 2 * (t.shape[0] > 1 ? t.stride[0] : t.shape[1]);
    const void *start =
        (const void *)((uintptr_t)t.data + index * bytes - (result ? FV_TILE_ROWS * pitch : 0));
    return fv_map_stack(map,
                        {start, result ? t.shape[0] + 1 : 1, result ? (int64_t)FV_TILE_ROWS : t.shape[0],
                         bytes, pitch, pitch},
                        FV_TILE_ROWS);
}

/* In a result's map, the panel from `column` on of 64 tokens from `first`, less those from `end` on. */
FV_DEVICE fv_stack_place box_of_tokens(int first, int end, int column) {
    const int rows = min(end - first, (int)FV_TILE_ROWS);
    return {first + rows, FV_TILE_ROWS - rows, 2 * column};
}

static inline bool is_plain(const fv_results &r) {
    return fv_only_scales(&r) && r.out.dtype != FV_FLOAT32 && !r.accumulate;
}

/* Runs the product if sm90_direct.cu has a kernel for it. */
fv_status fv_multiply_directly(const fv_product &p, int clusters, const fv_call *call, bool *done);
