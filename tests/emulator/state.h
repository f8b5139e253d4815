/* The state of a launch, shared by the parts of the emulator. */
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "emulator.h"
#include "fiber.h"
#include "intrinsics.h"
#include "rules/base.h"

namespace emu {

struct Block;
struct Warp;

/* Asynchronous work that retires in order, in committed groups. */
template <typename Item>
struct Groups {
    std::deque<Item> items;
    std::deque<size_t> ends;
    size_t retired = 0;

    size_t issued() const { return retired + items.size(); }
    void commit() { ends.push_back(issued()); }

    template <typename Retire>
    void retire_to(size_t end, Retire retire) {
        for (; retired < end; retired++, items.pop_front()) retire(items.front());
    }
    template <typename Retire>
    void wait(int pending, Retire retire) {
        for (; ends.size() > (size_t)pending; ends.pop_front()) retire_to(ends.front(), retire);
    }
};

struct Copy {
    char *to;
    const char *from;
    uint32_t bytes, live_bytes; /* the rest are zeros */
};

struct Store {
    char *to;
    const char *from;
    std::vector<char> seen; /* the source, when the store was issued */

    Site site;
    bool adds_floats = false;
};

/* One warp's quarter of a wgmma. */
struct Product {
    Wgmma shape;
    float *d[32];
    std::vector<char> a, b;  /* the operands, when it was issued */
    std::vector<float> seen; /* the accumulators, when the emulator last touched them */
    Site site;
};

struct Wait {
    const char *what;
    Site site;
    int barrier = -1;
    uint32_t mbarrier = 0;
};

struct Thread {
    Block *block;
    Warp *warp;
    int index;
    Fiber *fiber; /* null before the thread starts and after it exits */
    Wait wait;
    void *operands;
    int votes;
    Exchange exchange;
    Groups<Copy> copies;
    Groups<Store> stores;
};

struct Meeting {
    const char *name;
    uint32_t mask, arrived;
    Finish finish;
    Site site;
};

struct Warp {
    Thread *lanes;
    uint32_t alive, runnable;
    int lane_order;
    int64_t priority;
    std::vector<Meeting> meetings;
    int registers;
    bool fenced;
    Groups<Product> products;
};

struct Barrier {
    int expected, arrived, votes;
    std::vector<Thread *> waiters;
};

struct Mbarrier {
    int arrivals, pending;
    int64_t bytes, phase;
    std::vector<Thread *> waiters;
};

/* A copy in flight that will signal an mbarrier. */
struct Landing {
    uint32_t mbarrier;
    std::function<void()> land;
};

struct Block {
    int index, alive;
    std::vector<Thread> threads;
    std::vector<Warp> warps;
    std::vector<char> storage; /* shared memory and its margins */
    char *shared;
    uint32_t shared_bytes;
    Barrier barriers[16];
    std::map<uint32_t, Mbarrier> mbarriers;
    std::deque<Landing> landings;
    int spare_registers;
    std::vector<Thread *> register_waiters;
    std::vector<Block *> cluster;
    std::vector<Thread *> cluster_waiters; /* in the block of rank 0 */
};

extern Thread *self;

/* scheduler.cpp */
void suspend(Wait wait);
void wake(std::vector<Thread *> &waiters);
void require_hopper(const char *instruction, Site site);

/* memory.cpp */
void poison(char *at, size_t bytes);
void allocate_shared(Block &block, size_t bytes);
bool shared_margins_intact(Block &block);

/* warps.cpp */
void leave_warp();
void require_whole_warp(const char *instruction, Site site);

/* barriers.cpp */
void leave_barriers(Block &block);
Mbarrier &find_mbarrier(Block &block, uint32_t address, Site site);
void signal_mbarrier(Block &block, uint32_t address, int arrivals, int64_t bytes, Site site);
std::string describe_waits(const Block &block);

/* clusters.cpp */
Block &block_of_rank(int rank, Site site);
char *shared_in(Block &block, uint32_t address, uint32_t bytes, uint32_t alignment, Site site);

/* copies.cpp */
void finish_copies(Block &block);

/* matrices.cpp */
void decode(int type, const void *numbers, int count, float *to);
/* d[16, n] += a[16, k] * b[k, n] */
void multiply(float *d, const float *a, const float *b, int n, int k);

std::string format(const char *format, ...) __attribute__((format(printf, 1, 2)));
std::string describe(Site site);
int setting(const char *name, int absent);

} // namespace emu
