/* What the two blocks of a cluster tell each other. */
#pragma once

#include "gpu/ptx/cluster.cuh"
#include "gpu/tile/pipeline.cuh"

/* Gives a warp of each block the ticket of rank 0. It comes through rank 1's `slot`, which must be free, and
 * ends the phase `parity` of a barrier that counts one arrival.
 *
 * The whole warp waits. Where one lane does, ptxas may keep the barrier's address in a uniform register,
 * which the other lanes overwrite. */
FV_DEVICE int32_t fv_pass_ticket(int rank, int32_t ticket, int32_t *slot, const uint64_t *barrier,
                                 uint32_t parity) {
    const uint32_t address = fv_shared_address(barrier);
    __syncwarp();
    if (rank == 0) {
        if (fv_lane() == 0) fv_cluster_send(1, fv_shared_address(slot), ticket, address);
        return ticket;
    }
    if (fv_lane() == 0) fv_mbarrier_arrive_expect(address, sizeof *slot);
    __syncwarp();
    fv_mbarrier_wait(address, parity);
    return fv_uniform(*slot);
}
