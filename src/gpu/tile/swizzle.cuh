/* The layout of matrices in shared memory.
 *
 * A matrix is cut into panels 128 bytes wide. A panel stores its rows one after another and starts on a
 * 1024-byte boundary. The 16-byte chunk c of row r lies at position c ^ (r % 8), which spreads a column over
 * all banks. This is wgmma's 128-byte swizzle. */
#pragma once

#include "gpu/ptx/launch.cuh"

enum { FV_PANEL_ROW_BYTES = 128, FV_CHUNK_BYTES = 16 };

template <int PITCH = FV_PANEL_ROW_BYTES>
FV_DEVICE uint32_t fv_swizzle(int row, int chunk) {
    return (uint32_t)(row * PITCH + (chunk ^ (row & 7)) * FV_CHUNK_BYTES);
}

/* A wgmma operand that starts at `address`, in a row that is a multiple of 8. With k along the rows, a step
 * in k adds 32 bytes. Transposed, a step adds 16 rows, and an operand wider than 64 elements goes on in the
 * panels that follow, `panel_bytes` apart. */
FV_RULE uint64_t fv_descriptor(uint32_t address, uint32_t panel_bytes = 0) {
    uint32_t low = (address & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16;
    uint32_t high = (8 * FV_PANEL_ROW_BYTES) >> 4 | 1u << 30;
    return (uint64_t)high << 32 | low;
}

FV_DEVICE uint64_t fv_descriptor_advance(uint64_t descriptor, uint32_t bytes) {
    return (descriptor & 0xffffffff00000000) | ((uint32_t)descriptor + (bytes >> 4));
}
