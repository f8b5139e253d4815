/* Barriers and fences. Addresses are in shared memory. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* Named barriers 1 to 15; __syncthreads uses 0. `threads` counts those that arrive and those that wait.
 * Unlike __syncthreads, one for the whole block may be reached at different places in the code. */
FV_DEVICE void fv_barrier_sync(int id, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
FV_DEVICE void fv_barrier_arrive(int id, int threads) {
    asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* ---- Hopper only ---- */

FV_DEVICE void fv_mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

FV_DEVICE void fv_mbarrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives, and makes the phase also wait for `bytes` of bulk copies. */
FV_DEVICE void fv_mbarrier_arrive_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended. */
FV_DEVICE void fv_mbarrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Orders this thread's ordinary accesses to shared memory before later wgmma and bulk copies. */
FV_DEVICE void fv_fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* A whole warpgroup gives registers back, or waits for more. */
template <int COUNT>
FV_DEVICE void fv_registers_release() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
FV_DEVICE void fv_registers_acquire() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
