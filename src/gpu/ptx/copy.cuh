/* Asynchronous copies, and adds into global memory. 32-bit addresses are in shared memory. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* Copies 16 aligned bytes. If `live` is false it writes zeros and reads nothing. */
FV_DEVICE void fv_copy_async(uint32_t to, const void *from, bool live) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(live ? 16 : 0)
                 : "memory");
}

/* The same for data that is not wanted again soon, which L2 then evicts first. */
FV_DEVICE void fv_copy_async_once(uint32_t to, const void *from, bool live) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(live ? 16 : 0), "l"(policy)
                 : "memory");
}

/* fv_copy_async for 4 bytes. */
FV_DEVICE void fv_copy_word_async(uint32_t to, const void *from, bool live) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(live ? 4 : 0)
                 : "memory");
}

/* Asks for a line of global memory to be brought into L2. */
FV_DEVICE void fv_prefetch(const void *line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

FV_DEVICE void fv_copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits until at most PENDING of this thread's committed groups are in flight. */
template <int PENDING>
FV_DEVICE void fv_copy_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Counts as this thread's arrival once all of its earlier fv_copy_async have landed. */
FV_DEVICE void fv_copy_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Unlike atomicAdd, this needs no proof that the address is global, or else code for the other kinds. */
FV_DEVICE void fv_add_word(unsigned long long *to, unsigned long long word) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

/* If `chosen`, stores a word at `*at` in each of two arrays in global memory, and moves `*at` on. In C the
 * two stores would get a branch. */
FV_DEVICE void fv_append_pair(uint32_t chosen, uint32_t *at, float *scores, float score, int32_t *ids,
                              int32_t id) {
    asm volatile(
        "{\n.reg .pred chosen;\nsetp.ne.b32 chosen, %1, 0;\n"
        "@chosen st.global.f32 [%2], %3;\n@chosen st.global.s32 [%4], %5;\n@chosen add.u32 %0, %0, 1;\n}"
        : "+r"(*at)
        : "r"(chosen), "l"(scores + *at), "f"(score), "l"(ids + *at), "r"(id)
        : "memory");
}

/* ---- Hopper only. Bulk addresses and sizes are multiples of 16. ---- */

FV_DEVICE void fv_bulk_store(void *to, uint32_t from, uint32_t bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
}

FV_DEVICE void fv_bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until all but PENDING of this thread's committed stores have read their shared memory. */
template <int PENDING>
FV_DEVICE void fv_bulk_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/* Asks for global memory to be brought into L2. */
FV_DEVICE void fv_bulk_prefetch(const void *from, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

/* Adds four floats at a 16-byte boundary, each atomically. If `live` is false it does nothing, with no
 * branch. */
FV_DEVICE void fv_add4(float *to, float a, float b, float c, float d, bool live = true) {
    asm volatile("{\n.reg .pred live;\nsetp.ne.b32 live, %5, 0;\n"
                 "@live red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};\n}" ::"l"(to),
                 "f"(a), "f"(b), "f"(c), "f"(d), "r"((int)live)
                 : "memory");
}

/* Adds two pairs of 16-bit numbers at an 8-byte boundary, each number atomically. */
template <int TYPE>
FV_DEVICE void fv_add_pairs(void *to, uint32_t low, uint32_t high) {
    if constexpr (TYPE == FV_BFLOAT16)
        asm volatile("red.relaxed.gpu.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(to), "r"(low),
                     "r"(high)
                     : "memory");
    else
        asm volatile("red.relaxed.gpu.global.add.noftz.v2.f16x2 [%0], {%1, %2};" ::"l"(to), "r"(low),
                     "r"(high)
                     : "memory");
}
