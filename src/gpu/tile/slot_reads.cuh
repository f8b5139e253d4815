/* Reads of a row's slots that need no branch and no instruction after the load. So a thread's reads fly
 * together, where fv_slot_id would wait for each in turn. */
#pragma once

#include "gpu/ptx/launch.cuh"
#include "rules/slots.h"

/* An id's two words, or an id above every key if it is not `wanted`. A negative int32 is above them too. */
FV_DEVICE uint2 fv_request_words(const uint32_t *at, int words, bool wanted) {
    uint2 id = make_uint2(~0u, 0);
    if (wanted) id.x = __ldg(at);
    if (wanted && words == 2) id.y = __ldg(at + 1);
    return id;
}

FV_DEVICE int fv_id_words(const fv_tensor *indices) { return indices->dtype == FV_INT64 ? 2 : 1; }

FV_DEVICE const uint32_t *fv_id_address(const fv_tensor *indices, int64_t row, int32_t slot) {
    return (const uint32_t *)indices->data +
           fv_id_words(indices) * (row * indices->stride[0] + slot * indices->stride[1]);
}

FV_DEVICE uint2 fv_request_id(const fv_tensor *indices, int64_t row, int32_t slot, bool wanted) {
    return fv_request_words(fv_id_address(indices, row, slot), fv_id_words(indices), wanted);
}

FV_DEVICE int32_t fv_requested_key(uint2 id, int64_t keys) {
    return fv_live_key((int64_t)((uint64_t)id.y << 32 | id.x), keys);
}

/* Every `step`-th slot from `first` on. Past the length, each is dead. */
template <int COUNT>
FV_DEVICE void fv_read_slot_keys(int32_t (&keys)[COUNT], const fv_tensor *indices, int64_t row, int first,
                                 int step, int length, int64_t pool_keys) {
    uint2 ids[COUNT];
    const uint32_t *at = fv_id_address(indices, row, first);
    int words = fv_id_words(indices);
#pragma unroll
    for (int i = 0; i < COUNT; i++, at += words * step * indices->stride[1])
        ids[i] = fv_request_words(at, words, first + i * step < length);
#pragma unroll
    for (int i = 0; i < COUNT; i++) keys[i] = fv_requested_key(ids[i], pool_keys);
}

/* The same slots of a float32 matrix. Past the length, each is `absent`. */
template <int COUNT>
FV_DEVICE void fv_read_slot_floats(float (&values)[COUNT], const fv_tensor *t, int64_t row, int first,
                                   int step, int length, float absent) {
    const float *at = (const float *)t->data + row * t->stride[0] + first * t->stride[1];
#pragma unroll
    for (int i = 0; i < COUNT; i++, at += step * t->stride[1])
        values[i] = first + i * step < length ? *at : absent;
}
