/* Starts the thread blocks' rows together.
 *
 * Ids ascend, so blocks that are at the same tile find each other's keys in L2. They drift apart over a long
 * call, and where kv is far larger than L2 every key then comes from device memory. So in every few waves a
 * block waits a little, until nearly all have drawn their tickets. No result depends on the wait. */
#pragma once

#include "gpu/tile/key_stage.cuh"

/* How often a block may look, for about a tenth of a row's time. Two blocks of one token stay in step alone.
 */
static inline int32_t fv_wave_polls(const fv_attention_inputs *in, const fv_device *device) {
    bool gains = fv_present(&in->indices) && in->q.shape[1] <= FV_TILE_ROWS &&
                 fv_element_count(&in->kv) * (int64_t)sizeof(uint16_t) > 2 * (int64_t)device->cache_bytes;
    return gains ? (int32_t)fv_min(in->indices.shape[1] / (4 * FV_TILE_ROWS), 8) : 0;
}

/* With the mass, its rings pass through L2 too and the blocks drift faster. They then wait in every wave, and
 * for twice as long. */
template <bool WITH_MASS>
FV_DEVICE void fv_await_wave(const fv_block_queue *queue, int32_t index, int32_t polls) {
    constexpr int WAVES_BETWEEN_WAITS = WITH_MASS ? 1 : 4;
    if (!polls) return;
    if (WITH_MASS) polls *= 2;
    int32_t wave = index / queue->first, due = wave * queue->first - queue->first / 20;
    if (wave == 0 || wave % WAVES_BETWEEN_WAITS) return;
#pragma unroll 1
    for (int poll = 0; poll < polls && *(volatile int32_t *)queue->counter < due; poll++) __nanosleep(200);
}
