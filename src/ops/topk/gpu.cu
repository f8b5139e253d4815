/* Selection from given scores, on every GPU.
 *
 * A block reads one row, so of a transposed matrix it would use one score in each sector that it fetches.
 * Such a matrix is copied first, a slab of rows at a time. */
#include <stdlib.h>

#include "core/device.h"
#include "gpu/select/rows.h"

enum { SLAB_BYTES = 192 << 20, FEWEST_ROWS = 32 };

/* The rows in a slab, or 0 to read in place. Ranges, or room for every score, may leave most scores unread.
 */
static int64_t slab_rows(const fv_topk_args *a) {
    const fv_tensor &scores = a->scores;
    const int64_t rows = scores.shape[0], keys = scores.shape[1];
    const bool transposed = llabs(scores.stride[0]) == 1 && llabs(scores.stride[1]) >= FEWEST_ROWS;
    if (!transposed || fv_present(&a->starts) || fv_present(&a->lengths) || keys <= a->out.indices.shape[1])
        return 0;
    const int64_t most = SLAB_BYTES / (keys * fv_dtype_bytes(scores.dtype));
    return fv_min(rows, most) < FEWEST_ROWS ? 0 : fv_ceil_div(rows, fv_ceil_div(rows, most));
}

static void keep_rows(fv_tensor *t, int64_t first, int64_t count) {
    if (!fv_present(t)) return;
    if (t->data) t->data = (char *)t->data + first * t->stride[0] * fv_dtype_bytes(t->dtype);
    t->shape[0] = fv_min(count, t->shape[0] - first);
}

static fv_topk_args slab_of(fv_topk_args a, int64_t first, int64_t count) {
    fv_tensor *const by_row[] = {&a.scores, &a.out.indices, &a.out.lengths, &a.out.scores};
    for (fv_tensor *t : by_row) keep_rows(t, first, count);
    return a;
}

static void *take_copy(fv_arena *arena, const fv_tensor &scores, int64_t rows) {
    return fv_arena_take(arena, rows * scores.shape[1] * fv_dtype_bytes(scores.dtype));
}

static size_t workspace(const void *args, const fv_device *device) {
    const fv_topk_args *a = (const fv_topk_args *)args;
    const int64_t rows = slab_rows(a);
    if (!rows) return fv_select_workspace(a, device);
    const fv_topk_args first = slab_of(*a, 0, rows),
                       last = slab_of(*a, (a->scores.shape[0] - 1) / rows * rows, rows);
    fv_arena arena = {NULL, 0};
    take_copy(&arena, a->scores, rows);
    fv_arena_take(&arena, fv_max((int64_t)fv_select_workspace(&first, device),
                                 (int64_t)fv_select_workspace(&last, device)));
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    const fv_topk_args *a = (const fv_topk_args *)args;
    const int64_t rows = slab_rows(a);
    if (!rows) return fv_select(a, call);
    fv_arena arena = {call->work, 0};
    void *copy = take_copy(&arena, a->scores, rows);
    fv_call selecting = *call;
    selecting.work = (char *)fv_arena_take(&arena, 0);
    for (int64_t first = 0; first < a->scores.shape[0]; first += rows) {
        fv_topk_args slab = slab_of(*a, first, rows);
        const fv_tensor given = slab.scores;
        FV_TRY(fv_gpu_copy(&given, copy, call));
        slab.scores = fv_contiguous(copy, (fv_dtype)given.dtype, given.device, 2, given.shape);
        FV_TRY(fv_select(&slab, &selecting));
    }
    return FV_OK;
}

FV_IMPL fv_topk_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, workspace, run};
