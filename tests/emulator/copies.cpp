/* Asynchronous copies. A load poisons its destination at once and lands only when something waits for it, so
 * both a reader that is early and one that is late get NaN. A store's source must not change in flight. */
#include "state.h"

namespace emu {

static void land(const Copy &copy) {
    if (copy.live_bytes) memcpy(copy.to, copy.from, copy.live_bytes);
    memset(copy.to + copy.live_bytes, 0, copy.bytes - copy.live_bytes);
}

void copy_async(uint32_t to, const void *from, uint32_t bytes, uint32_t live_bytes, Site site) {
    if (live_bytes > bytes) fail(site, "a copy of %u bytes cannot read %u", bytes, live_bytes);
    if (live_bytes) check_global(from, bytes, site);
    Copy copy = {shared_at(to, bytes, bytes, site), (const char *)from, bytes, live_bytes};
    poison(copy.to, bytes);
    self->copies.items.push_back(copy);
}

void copy_commit() { self->copies.commit(); }
void copy_wait(int pending) { self->copies.wait(pending, land); }

void copy_arrive(uint32_t barrier, Site site) {
    find_mbarrier(*self->block, barrier, site);
    self->block->landings.push_back({barrier, [=, thread = self, end = self->copies.issued()] {
                                         thread->copies.retire_to(end, land);
                                         signal_mbarrier(*thread->block, barrier, 1, 0, site);
                                     }});
}

static void check_bulk(uint32_t bytes, Site site) {
    require_hopper("a bulk copy", site);
    if (bytes % 16) fail(site, "a bulk copy of %u bytes, which is no multiple of 16", bytes);
}

/* Calls visit(offset in the panel, chunk) for every 16 bytes. */
template <typename Visit>
static void each_chunk(const Tile &tile, Visit visit) {
    for (int row = 0; row < tile.rows; row++)
        for (int chunk = 0; chunk < tile.row_bytes / 16; chunk++)
            visit(tile.row_bytes * row + 16 * (tile.row_bytes == 128 ? chunk ^ row % 8 : chunk),
                  tile.find(row, 16 * chunk));
}

void tile_load(int rank, uint32_t to, const Tile &from, uint32_t barrier, Site site) {
    uint32_t bytes = from.row_bytes * from.rows;
    check_bulk(bytes, site);
    Block *block = &block_of_rank(rank, site);
    find_mbarrier(*block, barrier, site);
    char *panel = shared_in(*block, to, bytes, from.row_bytes == 128 ? 1024 : 128, site);
    poison(panel, bytes);
    auto land_tile = [=] {
        each_chunk(from, [=](int at, Chunk source) { land({panel + at, source.data, 16, source.bytes}); });
        signal_mbarrier(*block, barrier, 0, -(int64_t)bytes, site);
    };
    block->landings.push_back({barrier, land_tile});
}

void tile_store(const Tile &to, uint32_t from, Site site, bool adds_floats) {
    shared_at(from, 128 * to.rows, 1024, site);
    each_chunk(to, [=](int at, Chunk target) {
        if (!target.bytes) return;
        bulk_store(target.data, from + at, target.bytes, site);
        self->stores.items.back().adds_floats = adds_floats;
    });
}

void bulk_store(void *to, uint32_t from, uint32_t bytes, Site site) {
    check_bulk(bytes, site);
    check_global(to, 16, site);
    const char *source = shared_at(from, bytes, 16, site);
    self->stores.items.push_back({(char *)to, source, {source, source + bytes}, site});
}

static void finish_store(const Store &store) {
    size_t bytes = store.seen.size();
    if (!std::equal(store.seen.begin(), store.seen.end(), store.from))
        fail(store.site, "this bulk store's source changed while it was in flight");
    if (!store.adds_floats) memcpy(store.to, store.from, bytes);
    for (size_t i = 0; store.adds_floats && i < bytes / sizeof(float); i++)
        ((float *)store.to)[i] += ((const float *)store.from)[i];
}

void bulk_commit() { self->stores.commit(); }
void bulk_wait(int pending) { self->stores.wait(pending, finish_store); }

void finish_copies(Block &block) {
    for (Thread &thread : block.threads) {
        thread.copies.retire_to(thread.copies.issued(), land);
        if (!thread.stores.items.empty())
            fail(thread.stores.items.front().site,
                 "the block ends before this bulk store has read its source");
    }
}

} // namespace emu
