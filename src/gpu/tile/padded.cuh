/* Rows of 16-bit numbers in shared memory, for mma.sync kernels of 256 threads.
 *
 * A tile has 32 rows, each padded by 16 bytes. That spreads a column over all banks and, unlike a swizzle,
 * leaves every fragment at a constant offset from one address, which saves registers. */
#pragma once

#include "gpu/ptx/copy.cuh"
#include "rules/slots.h"

enum { FV_PADDED_ROWS = 32, FV_PADDED_THREADS = 256, FV_MAX_WINDOW_SLOTS = 2048 };

template <int WIDTH>
struct fv_padded {
    static constexpr int PITCH = 2 * WIDTH + 16;
    alignas(16) char bytes[FV_PADDED_ROWS * PITCH];
};

/* The row that this thread and its seven neighbours copy. */
FV_DEVICE int fv_own_row() { return (int)threadIdx.x / 8; }

/* Starts to copy `columns` numbers into this thread's row, and fills the rest with zeros. */
template <int WIDTH>
FV_DEVICE void fv_padded_load(fv_padded<WIDTH> *tile, const uint16_t *row, int columns) {
    int first = (int)threadIdx.x % 8 * 8;
    uint32_t to = fv_shared_address(tile) + fv_own_row() * tile->PITCH + 2 * first;
#pragma unroll
    for (int column = 0; column < WIDTH; column += 64)
        fv_copy_async(to + 2 * column, row + first + column, column < columns - first);
}

FV_DEVICE const uint16_t *fv_head_row(const fv_tensor *t, int64_t token, int head) {
    return (const uint16_t *)t->data + token * t->stride[0] + head * t->stride[1];
}

/* Starts to copy 32 heads of a [T,H,columns] tensor. Heads that it lacks become zeros. */
template <int WIDTH>
FV_DEVICE void fv_padded_load_heads(fv_padded<WIDTH> *tile, const fv_tensor *t, int64_t token,
                                    int first_head) {
    int head = first_head + fv_own_row();
    bool present = head < t->shape[1];
    fv_padded_load(tile, fv_head_row(t, token, present ? head : 0), present ? (int)t->shape[2] : 0);
}

/* Writes 32 heads of a contiguous [T,H,columns] tensor, within the columns [begin, end). */
template <int WIDTH>
FV_DEVICE void fv_padded_store_heads(const fv_padded<WIDTH> *tile, const fv_tensor *t, int64_t token,
                                     int first_head, int begin, int end) {
    int head = first_head + fv_own_row(), columns = (int)t->shape[2];
    if (head >= t->shape[1]) return;
    uint16_t *row = (uint16_t *)t->data + (token * t->shape[1] + head) * columns;
    for (int column = begin + (int)threadIdx.x % 8 * 8; column < min(columns, end); column += 64)
        *(uint4 *)&row[column] = *(const uint4 *)&tile->bytes[fv_own_row() * tile->PITCH + 2 * column];
}

/* A lane's offset for loading 16 rows by 16 columns as the a operand of fv_mma. With a transposing load,
 * it gives the b operands of two products instead, where rows are the axis that is summed. */
FV_DEVICE uint32_t fv_square_offset(int pitch) {
    return threadIdx.x % 16 * pitch + threadIdx.x % 32 / 16 * 16;
}

/* The same with rows and columns in each other's roles. */
FV_DEVICE uint32_t fv_flipped_square_offset(int pitch) {
    return (threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8) * pitch + threadIdx.x % 16 / 8 * 16;
}

/* The keys of a row's next slots, in shared memory. Reading them ahead keeps global loads out of a loop. */
struct fv_key_window {
    int32_t *keys;
    uint32_t slots; /* a power of two */
};

/* The largest useful window that fits after `used` bytes. */
static inline uint32_t fv_window_slots(size_t used, const fv_device *device) {
    uint32_t slots = FV_MAX_WINDOW_SLOTS;
    while (used + slots * sizeof(int32_t) > (size_t)device->shared_bytes) slots /= 2;
    return slots;
}

/* fv_slot_key would wait for each load in turn. These have no branch between them, so they fly together. */
template <typename Id>
FV_DEVICE void fv_window_read(fv_key_window window, const fv_attention_inputs *in, int64_t token, int first,
                              int length) {
    constexpr int BATCH = FV_MAX_WINDOW_SLOTS / FV_PADDED_THREADS;
    const Id *row = (const Id *)in->indices.data + token * in->indices.stride[0];
    Id ids[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
        uint32_t i = threadIdx.x + j * FV_PADDED_THREADS;
        ids[j] =
            i < window.slots && (int)i < length - first ? row[(first + i) * in->indices.stride[1]] : FV_DEAD;
    }
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
        uint32_t i = threadIdx.x + j * FV_PADDED_THREADS;
        if (i < window.slots) window.keys[i] = fv_live_key(ids[j], in->kv.shape[0]);
    }
}

/* Fills the window from slot `first` on. Readers need a barrier after it. */
FV_DEVICE void fv_window_fill(fv_key_window window, const fv_attention_inputs *in, int64_t token, int first,
                              int length) {
    if (in->indices.dtype == FV_INT64)
        fv_window_read<int64_t>(window, in, token, first, length);
    else
        fv_window_read<int32_t>(window, in, token, first, length);
}

/* Starts to gather the rows of kv for the 32 slots from `slot`, with zeros for dead ones, and gives a bit for
 * each live one. If there is none it copies nothing. A whole block calls it for each tile in turn, after a
 * barrier. The window must have been filled from slot 0. */
template <int WIDTH>
FV_DEVICE uint32_t fv_padded_gather(fv_padded<WIDTH> *tile, fv_key_window window,
                                    const fv_attention_inputs *in, int64_t token, int slot, int length) {
    if (slot >= length) return 0;
    uint32_t first = slot & (window.slots - 1);
    if (slot > 0 && first == 0) {
        fv_window_fill(window, in, token, slot, length);
        __syncthreads();
    }
    int32_t key = window.keys[first + fv_own_row()];
    uint32_t live = __ballot_sync(0xffffffff, window.keys[first + threadIdx.x % 32] != FV_DEAD);
    if (live)
        fv_padded_load(tile, (const uint16_t *)in->kv.data + max(key, 0) * in->kv.stride[0],
                       key == FV_DEAD ? 0 : (int)in->kv.shape[1]);
    fv_copy_commit();
    return live;
}
