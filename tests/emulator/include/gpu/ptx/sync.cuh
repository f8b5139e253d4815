/* The emulation of src/gpu/ptx/sync.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE void fv_barrier_sync(int id, int threads, FV_SITE) { emu::barrier(id, threads, true, false, site); }
FV_DEVICE void fv_barrier_arrive(int id, int threads, FV_SITE) {
    emu::barrier(id, threads, false, false, site);
}

FV_DEVICE void fv_mbarrier_init(uint32_t barrier, int arrivals, FV_SITE) {
    emu::mbarrier_init(barrier, arrivals, site);
}
FV_DEVICE void fv_mbarrier_arrive(uint32_t barrier, FV_SITE) { emu::mbarrier_arrive(barrier, 0, site); }
FV_DEVICE void fv_mbarrier_arrive_expect(uint32_t barrier, uint32_t bytes, FV_SITE) {
    emu::mbarrier_arrive(barrier, bytes, site);
}
FV_DEVICE void fv_mbarrier_wait(uint32_t barrier, uint32_t parity, FV_SITE) {
    emu::mbarrier_wait(barrier, parity, site);
}

/* The host has one view of memory, so a missing fence goes unseen. */
FV_DEVICE void fv_fence_async_shared() {}

template <int COUNT>
FV_DEVICE void fv_registers_release(FV_SITE) {
    emu::set_registers(COUNT, false, site);
}
template <int COUNT>
FV_DEVICE void fv_registers_acquire(FV_SITE) {
    emu::set_registers(COUNT, true, site);
}
