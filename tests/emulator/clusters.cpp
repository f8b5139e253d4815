/* What the blocks of a cluster do to each other. */
#include "state.h"

namespace emu {

Block &block_of_rank(int rank, Site site) {
    const std::vector<Block *> &cluster = self->block->cluster;
    if (rank == OWN_BLOCK) return *self->block;
    if (rank < 0 || rank >= (int)cluster.size()) fail(site, "the cluster has no block of rank %d", rank);
    if (!cluster[rank]->alive) fail(site, "the block of rank %d has ended", rank);
    return *cluster[rank];
}

char *shared_in(Block &block, uint32_t address, uint32_t bytes, uint32_t alignment, Site site) {
    return block.shared + (shared_at(address, bytes, alignment, site) - self->block->shared);
}

void cluster_sync(Site site) {
    require_hopper("a cluster's barrier", site);
    const std::vector<Block *> &cluster = self->block->cluster;
    std::vector<Thread *> &waiters = cluster[0]->cluster_waiters;
    if (waiters.size() + 1 == cluster.size() * blockDim.x) return wake(waiters);
    waiters.push_back(self);
    suspend({"the rest of its cluster", site});
}

void cluster_arrive(int rank, uint32_t barrier, Site site) {
    signal_mbarrier(block_of_rank(rank, site), barrier, 1, 0, site);
    preempt();
}

void cluster_send(int rank, uint32_t to, const void *from, uint32_t bytes, uint32_t barrier, Site site) {
    Block *block = &block_of_rank(rank, site);
    find_mbarrier(*block, barrier, site);
    char *place = shared_in(*block, to, bytes, bytes, site);
    uint4 sent;
    memcpy(&sent, from, bytes);
    poison(place, bytes);
    block->landings.push_back({barrier, [=] {
                                   memcpy(place, &sent, bytes);
                                   signal_mbarrier(*block, barrier, 0, -(int64_t)bytes, site);
                               }});
}

} // namespace emu
