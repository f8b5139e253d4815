/* Instructions that a warp's lanes execute together. */
#include "state.h"

namespace emu {

/* Ends a meeting if no living lane is still to come. */
static bool try_finish(Warp &warp, size_t index) {
    Meeting meeting = warp.meetings[index];
    if (meeting.mask & warp.alive & ~meeting.arrived) return false;
    warp.meetings.erase(warp.meetings.begin() + (ptrdiff_t)index);
    void *operands[32];
    for (int i = 0; i < 32; i++) operands[i] = meeting.arrived >> i & 1 ? warp.lanes[i].operands : nullptr;
    if (meeting.finish) meeting.finish(operands, meeting.site);
    warp.runnable |= meeting.arrived;
    return true;
}

void converge(const char *name, uint32_t mask, void *operands, Finish finish, Site site) {
    Warp &warp = *self->warp;
    if (!(mask >> lane() & 1)) fail(site, "%s whose mask %08x leaves out this lane", name, mask);
    size_t index = 0;
    while (index < warp.meetings.size() &&
           (warp.meetings[index].mask != mask || warp.meetings[index].finish != finish))
        index++;
    if (index == warp.meetings.size()) warp.meetings.push_back({name, mask, 0, finish, site});
    warp.meetings[index].arrived |= 1u << lane();
    self->operands = operands;
    if (try_finish(warp, index))
        preempt();
    else
        suspend({name, site});
}

void leave_warp() {
    Warp &warp = *self->warp;
    if (!warp.products.items.empty())
        fail(warp.products.items.front().site, "the thread exits with this wgmma in flight");
    warp.alive &= ~(1u << lane());
    warp.runnable &= warp.alive;
    for (size_t index = warp.meetings.size(); index-- > 0;) try_finish(warp, index);
}

void require_whole_warp(const char *instruction, Site site) {
    if (self->warp->alive != ALL_LANES)
        fail(site, "%s needs all 32 lanes, and has %08x", instruction, self->warp->alive);
}

static void share_values(void *const *operands, Site) {
    Exchange all = {};
    for (int i = 0; i < 32; i++)
        if (operands[i]) all.values[i] = *(uint64_t *)operands[i], all.lanes |= 1u << i;
    for (int i = 0; i < 32; i++)
        if (operands[i]) self->warp->lanes[i].exchange = all;
}

Exchange &exchange(const char *name, uint32_t mask, uint64_t value, Site site) {
    converge(name, mask, &value, share_values, site);
    return self->exchange; // NOLINT(clang-analyzer-core.StackAddressEscape): read only while this lane waits
}

} // namespace emu
