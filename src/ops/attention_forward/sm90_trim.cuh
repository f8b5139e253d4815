/* Finds where each row's live slots start and end. The walk waits for each dead tile's ids in turn, so rows
 * that are padded with -1 and have no lengths would otherwise take up to three times as long. */
#pragma once

#include "gpu/tile/gather.cuh"
#include "gpu/tile/slot_reads.cuh"

enum { TRIM_THREADS = 256, TRIM_READS = 16 };

struct trim_params {
    fv_tensor indices;
    int64_t keys;
    int2 *live;       /* for each row: the first, and the one past the last. Zeros if it has none */
    int32_t *counter; /* is set to 0, which saves a launch */
};

/* Widens `found` to take in the live ones of a lane's READS slots, from `first` on. */
template <int READS>
FV_DEVICE fv_range look_at_slots(const trim_params *p, int64_t row, int first, fv_range found) {
    int32_t keys[READS];
    fv_read_slot_keys(keys, &p->indices, row, first + fv_lane(), 32, (int)p->indices.shape[1], p->keys);
#pragma unroll
    for (int i = 0; i < READS; i++) {
        int slot = first + 32 * i + fv_lane();
        if (keys[i] != FV_DEAD) found = {min(found.start, slot), max(found.end, slot + 1)};
    }
    return found;
}

/* A warp takes a row. A full one is known by its two ends. */
FV_KERNEL(TRIM_THREADS, 1) trim_rows(FV_PARAMS(trim_params) p) {
    int64_t row = (int64_t)blockIdx.x * (TRIM_THREADS / 32) + threadIdx.x / 32;
    if (row >= p.indices.shape[0]) return;
    int width = (int)p.indices.shape[1];
    fv_range found = look_at_slots<1>(&p, row, width - 32, look_at_slots<1>(&p, row, 0, {width, 0}));
    if (!__any_sync(~0u, found.start < 32) || !__any_sync(~0u, found.end > width - 32))
        for (int first = 32; first < width - 32; first += 32 * TRIM_READS)
            found = look_at_slots<TRIM_READS>(&p, row, first, found);
    int end = __reduce_max_sync(~0u, found.end), start = __reduce_min_sync(~0u, found.start);
    if (fv_lane() > 0) return;
    p.live[row] = make_int2(min(start, end), end);
    if (row == 0) *p.counter = 0;
}
