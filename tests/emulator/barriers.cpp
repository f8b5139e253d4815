/* Named barriers, mbarriers and register budgets: all that a thread can wait for in another warp. */
#include "state.h"

namespace emu {

static void try_release(Block &block, Barrier &barrier) {
    if (barrier.arrived < (barrier.expected == WHOLE_BLOCK ? block.alive : barrier.expected)) return;
    for (Thread *thread : barrier.waiters) thread->votes = barrier.votes;
    wake(barrier.waiters);
    barrier.arrived = barrier.votes = 0;
}

void leave_barriers(Block &block) {
    if (block.barriers[0].arrived) try_release(block, block.barriers[0]);
}

struct Arrival {
    int id, threads;
    bool wait, vote;
    Thread *thread;
};

/* A warp arrives as one. */
static void arrive(void *const *operands, Site site) {
    const Arrival *first = nullptr;
    for (int i = 0; i < 32; i++) {
        auto *arrival = (const Arrival *)operands[i];
        if (!arrival) continue;
        if (!first) first = arrival;
        if (arrival->id != first->id || arrival->wait != first->wait)
            fail(site, "a warp's lanes are at different barriers");
        Barrier &barrier = self->block->barriers[arrival->id];
        if (barrier.arrived && barrier.expected != arrival->threads)
            fail(site, "barrier %d is given %d threads here and %d elsewhere", arrival->id, arrival->threads,
                 barrier.expected);
        barrier.expected = arrival->threads;
        barrier.arrived++, barrier.votes += arrival->vote;
        arrival->thread->votes = -1;
        if (arrival->wait) barrier.waiters.push_back(arrival->thread);
    }
    if (first) try_release(*self->block, self->block->barriers[first->id]);
}

int barrier(int id, int threads, bool wait, bool vote, Site site) {
    if (id < 0 || id > 15 || (threads != WHOLE_BLOCK && (threads < 32 || threads % 32)))
        fail(site, "there is no barrier %d of %d threads", id, threads);
    Arrival arrival = {id, threads, wait, vote, self};
    converge("the rest of its warp, at a barrier", ALL_LANES, &arrival, arrive, site);
    while (wait && self->votes < 0) suspend({"barrier", site, id});
    return self->votes;
}

constexpr int MBARRIER_LIMIT = (1 << 20) - 1;

void mbarrier_init(uint32_t address, int arrivals, Site site) {
    require_hopper("mbarrier", site);
    poison(shared_at(address, 8, 8, site), 8);
    if (arrivals < 1 || arrivals > MBARRIER_LIMIT)
        fail(site, "an mbarrier cannot count %d arrivals", arrivals);
    Mbarrier &mbarrier = self->block->mbarriers[address];
    if (!mbarrier.waiters.empty()) fail(site, "this mbarrier is in use");
    mbarrier = {arrivals, arrivals, 0, 0, {}};
}

Mbarrier &find_mbarrier(Block &block, uint32_t address, Site site) {
    auto found = block.mbarriers.find(address);
    if (found == block.mbarriers.end()) fail(site, "no mbarrier has been set up at address %u", address);
    return found->second;
}

void signal_mbarrier(Block &block, uint32_t address, int arrivals, int64_t bytes, Site site) {
    Mbarrier &mbarrier = find_mbarrier(block, address, site);
    mbarrier.pending -= arrivals, mbarrier.bytes += bytes;
    if (mbarrier.pending < 0)
        fail(site, "the mbarrier at %u gets more than its %d arrivals in one phase", address,
             mbarrier.arrivals);
    if (llabs(mbarrier.bytes) > MBARRIER_LIMIT)
        fail(site, "the byte count of the mbarrier at %u overflows", address);
    if (mbarrier.pending || mbarrier.bytes) return;
    mbarrier.pending = mbarrier.arrivals;
    mbarrier.phase++;
    wake(mbarrier.waiters);
}

void mbarrier_arrive(uint32_t address, uint32_t expected_bytes, Site site) {
    signal_mbarrier(*self->block, address, 1, expected_bytes, site);
    preempt();
}

/* A thread that wakes looks again, so one that is two phases late misses its turn, as on a GPU. */
void mbarrier_wait(uint32_t address, uint32_t parity, Site site) {
    if (parity > 1) fail(site, "a parity must be 0 or 1, got %u", parity);
    Mbarrier &mbarrier = find_mbarrier(*self->block, address, site);
    while (mbarrier.phase % 2 == parity) {
        mbarrier.waiters.push_back(self);
        suspend({"mbarrier", site, -1, address});
    }
}

void set_registers(int count, bool acquire, Site site) {
    require_hopper("setmaxnreg", site);
    require_whole_warp("setmaxnreg", site);
    Warp &warp = *self->warp;
    Block &block = *self->block;
    __syncwarp(ALL_LANES, site);
    if (count < 24 || count > 256 || count % 8 || (acquire ? count < warp.registers : count > warp.registers))
        fail(site, "a thread with %d registers cannot %s to %d", warp.registers, acquire ? "grow" : "shrink",
             count);
    while (count - warp.registers > block.spare_registers) {
        block.register_waiters.push_back(self);
        suspend({"registers that no warp has given back", site});
    }
    block.spare_registers -= count - warp.registers;
    warp.registers = count;
    wake(block.register_waiters);
}

static std::string describe_wait(const Block &block, const Thread &thread) {
    if (!(thread.warp->alive >> thread.index % 32 & 1)) return "have exited";
    const Wait &wait = thread.wait;
    std::string text = "wait at " + describe(wait.site) + " for " + wait.what;
    if (wait.barrier >= 0) {
        const Barrier &barrier = block.barriers[wait.barrier];
        text += format(" %d (%d of %d threads came)", wait.barrier, barrier.arrived,
                       barrier.expected == WHOLE_BLOCK ? block.alive : barrier.expected);
    } else if (wait.mbarrier) {
        const Mbarrier &mbarrier = block.mbarriers.at(wait.mbarrier);
        text +=
            format(" at %u (phase %lld lacks %d of %d arrivals and %lld bytes)", wait.mbarrier,
                   (long long)mbarrier.phase, mbarrier.pending, mbarrier.arrivals, (long long)mbarrier.bytes);
    }
    return text;
}

std::string describe_waits(const Block &block) {
    std::string text = format("block %d:", block.index);
    for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
        std::string wait = describe_wait(block, block.threads[first]);
        while (end < block.threads.size() && describe_wait(block, block.threads[end]) == wait) end++;
        text += format("\n  threads %zu-%zu %s", first, end - 1, wait.c_str());
    }
    return text;
}

} // namespace emu
