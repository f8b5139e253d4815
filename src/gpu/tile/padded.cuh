/* Rows of 16-bit numbers in shared memory, for mma.sync kernels of 256 threads.
 *
 * A tile has 32 rows, each padded by 16 bytes. That spreads a column over all banks and, unlike a swizzle,
 * leaves every fragment at a constant offset from one address, which saves registers. */
#pragma once

#include "gpu/tile/gather.cuh"

enum { FV_PADDED_ROWS = 32, FV_PADDED_THREADS = 256 };

template <int WIDTH>
struct fv_padded {
    static constexpr int PITCH = 2 * WIDTH + 16;
    alignas(16) char bytes[FV_PADDED_ROWS * PITCH];
};

/* The row that this thread and its seven neighbours copy. */
FV_DEVICE int fv_own_row() { return (int)(threadIdx.x / 8); }

/* A thread's share of copying its row: 16 bytes of every 128. */
struct fv_row_copy {
    uint32_t to;
    const uint16_t *from;
    int columns; /* that the source has, from there on */
};

/* The source has `columns` numbers, and the rest become zeros. */
template <int WIDTH>
FV_DEVICE fv_row_copy fv_plan_row_copy(fv_padded<WIDTH> *tile, const uint16_t *row, int columns) {
    int first = 8 * fv_gather_chunk();
    return {fv_shared_address(tile) + fv_own_row() * tile->PITCH + 2 * first, row + first, columns - first};
}

/* Starts on the 64 columns of one panel. */
FV_DEVICE void fv_copy_panel(fv_row_copy copy, int panel) {
    fv_copy_async(copy.to + 128 * panel, copy.from + 64 * panel, 64 * panel < copy.columns);
}

template <int WIDTH>
FV_DEVICE void fv_copy_row(fv_row_copy copy) {
#pragma unroll
    for (int panel = 0; panel < WIDTH / 64; panel++) fv_copy_panel(copy, panel);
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
    fv_copy_row<WIDTH>(
        fv_plan_row_copy(tile, fv_head_row(t, token, present ? head : 0), present ? (int)t->shape[2] : 0));
}

/* Brings them into L2, if the token exists. */
FV_DEVICE void fv_padded_prefetch_heads(const fv_tensor *t, int64_t token, int first_head) {
    int head = first_head + fv_own_row();
    if (token >= t->shape[0] || head >= t->shape[1]) return;
#pragma unroll 1
    for (int column = 64 * fv_gather_chunk(); column < t->shape[2]; column += 8 * 64)
        fv_prefetch(fv_head_row(t, token, head) + column);
}

/* Eight threads write a row of the tile to a contiguous [T,H,columns] tensor, within the columns [begin,
 * end). */
template <int WIDTH>
FV_DEVICE void fv_padded_store_row(const fv_padded<WIDTH> *tile, int tile_row, const fv_tensor *t,
                                   int64_t token, int first_head, int begin, int end) {
    int head = first_head + tile_row, columns = (int)t->shape[2];
    if (head >= t->shape[1]) return;
    uint16_t *row = (uint16_t *)t->data + (token * t->shape[1] + head) * columns;
#pragma unroll 4
    for (int column = begin + 8 * fv_gather_chunk(); column < min(columns, end); column += 64)
        *(uint4 *)&row[column] = *(const uint4 *)&tile->bytes[tile_row * tile->PITCH + 2 * column];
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
