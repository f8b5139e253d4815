/* The emulation of src/gpu/ptx/copy.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE void fv_copy_async(uint32_t to, const void *from, bool live, FV_SITE) {
    emu::copy_async(to, from, 16, live ? 16 : 0, site);
}
FV_DEVICE void fv_copy_async_once(uint32_t to, const void *from, bool live, FV_SITE) {
    emu::copy_async(to, from, 16, live ? 16 : 0, site);
}

FV_DEVICE void fv_copy_word_async(uint32_t to, const void *from, bool live, FV_SITE) {
    emu::copy_async(to, from, 4, live ? 4 : 0, site);
}

/* A read, so that AddressSanitizer checks the address. */
FV_DEVICE void fv_prefetch(const void *line) { (void)*(const volatile char *)line; }
FV_DEVICE void fv_copy_commit() { emu::copy_commit(); }
template <int PENDING>
FV_DEVICE void fv_copy_wait() {
    emu::copy_wait(PENDING);
}
FV_DEVICE void fv_copy_arrive(uint32_t barrier, FV_SITE) { emu::copy_arrive(barrier, site); }

FV_DEVICE void fv_append_pair(uint32_t chosen, uint32_t *at, float *scores, float score, int32_t *ids,
                              int32_t id, FV_SITE) {
    if (!chosen) return;
    emu::check_global(scores + *at, sizeof score, site), emu::check_global(ids + *at, sizeof id, site);
    scores[*at] = score, ids[*at] = id;
    ++*at;
}

FV_DEVICE void fv_add_word(unsigned long long *to, unsigned long long word, FV_SITE) {
    emu::check_global(to, sizeof word, site);
    *to += word;
}

FV_DEVICE void fv_bulk_store(void *to, uint32_t from, uint32_t bytes, FV_SITE) {
    emu::bulk_store(to, from, bytes, site);
}
FV_DEVICE void fv_bulk_commit() { emu::bulk_commit(); }
template <int PENDING>
FV_DEVICE void fv_bulk_wait_read() {
    emu::bulk_wait(PENDING);
}

FV_DEVICE void fv_bulk_prefetch(const void *from, uint32_t bytes, FV_SITE) {
    emu::check_global(from, 16, site);
    if (bytes % 16) emu::fail(site, "a prefetch of %u bytes, which is no multiple of 16", bytes);
}

FV_DEVICE void fv_add4(float *to, float a, float b, float c, float d, bool live = true, FV_SITE) {
    if (!live) return;
    emu::check_global(to, 16, site);
    to[0] += a, to[1] += b, to[2] += c, to[3] += d;
}

template <int TYPE>
FV_DEVICE void fv_add_pairs(void *to, uint32_t low, uint32_t high, FV_SITE) {
    using Number = std::conditional_t<TYPE == FV_BFLOAT16, __nv_bfloat16, __half>;
    emu::check_global(to, 8, site);
    const uint32_t pairs[] = {low, high};
    for (int i = 0; i < 4; i++)
        ((Number *)to)[i] = Number((float)((Number *)to)[i] + (float)((const Number *)pairs)[i]);
}
