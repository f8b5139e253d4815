/* Shared memory, and checks of addresses. */
#include <sanitizer/asan_interface.h>

#include "state.h"

namespace emu {

/* A GPU keeps the first 1 KiB of addresses for itself. */
constexpr uint32_t SHARED_BASE = 1024, SHARED_ALIGNMENT = 1024, MARGIN = 4096;

static char poison_at(const char *at) { return (char)(POISON >> (uintptr_t)at % 4 * 8); }

void poison(char *at, size_t bytes) {
    for (size_t i = 0; i < bytes; i += sizeof POISON) memcpy(at + i, &POISON, sizeof POISON);
}

void allocate_shared(Block &block, size_t bytes) {
    block.storage.resize(fv_round_up((int64_t)bytes, 4) + 2 * (size_t)MARGIN + SHARED_ALIGNMENT);
    poison(block.storage.data(), block.storage.size());
    block.shared = block.storage.data() + MARGIN;
    block.shared += -(uintptr_t)block.shared % SHARED_ALIGNMENT;
    block.shared_bytes = (uint32_t)bytes;
    ASAN_POISON_MEMORY_REGION(block.shared - MARGIN, MARGIN);
    ASAN_POISON_MEMORY_REGION(block.shared + bytes, MARGIN);
}

bool shared_margins_intact(Block &block) {
    ASAN_UNPOISON_MEMORY_REGION(block.storage.data(), block.storage.size());
    for (const char *margin : {block.shared - MARGIN, block.shared + block.shared_bytes})
        for (const char *at = margin; at < margin + MARGIN; at++)
            if (*at != poison_at(at)) return false;
    return true;
}

char *shared_memory() { return self->block->shared; }

uint32_t shared_address(const void *pointer, Site site) {
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)self->block->shared;
    if (offset > self->block->shared_bytes) fail(site, "%p is not in shared memory", pointer);
    return SHARED_BASE + (uint32_t)offset;
}

char *shared_at(uint32_t address, uint32_t bytes, uint32_t alignment, Site site) {
    int64_t offset = (int64_t)address - SHARED_BASE;
    if (offset < 0 || offset + bytes > self->block->shared_bytes)
        fail(site, "%u bytes at offset %lld are outside the %u bytes of shared memory", bytes,
             (long long)offset, self->block->shared_bytes);
    if (address & (alignment - 1))
        fail(site, "shared offset %lld is no multiple of %u", (long long)offset, alignment);
    return self->block->shared + offset;
}

void check_global(const void *pointer, uint32_t alignment, Site site) {
    if (!pointer || (uintptr_t)pointer & (alignment - 1))
        fail(site, "global address %p is null or no multiple of %u", pointer, alignment);
}

} // namespace emu
