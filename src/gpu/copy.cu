/* Copies an input whose layout the kernels cannot read in place. A block reads a tile element by element,
 * along its rows or, if they lie closer together than their elements do, across them. It writes whole chunks.
 */
#include <stdlib.h>

#include "gpu/ptx/launch.cuh"

enum { THREADS = 256, ROWS = 64, COLUMNS = 128, READS = ROWS * COLUMNS / THREADS };

struct copy_params {
    fv_tensor from;
    void *to;
    int64_t rows, width, step; /* `step` leads to a row's next element */
    int tiles_in_a_row;
    bool across;
};

template <typename Element>
struct copy_shared {
    int64_t starts[ROWS];
    Element tile[ROWS]
                [COLUMNS + 4 / sizeof(Element)]; /* an odd number of words spreads a column over the banks */
};

template <typename Element>
FV_DEVICE void read_tile(const copy_params &p, copy_shared<Element> *sh, int rows, int columns) {
    const int thread = (int)threadIdx.x;
    const int row = p.across ? thread % ROWS : thread / COLUMNS, down = p.across ? 0 : THREADS / COLUMNS;
    const int column = p.across ? thread / ROWS : thread % COLUMNS, right = p.across ? THREADS / ROWS : 0;
    Element read[READS];
    /* Past the edge it reads the last row or column again, so that no branch comes between the reads. */
#pragma unroll
    for (int i = 0; i < READS; i++)
        read[i] = ((const Element *)p.from.data)[sh->starts[min(row + i * down, rows - 1)] +
                                                 min(column + i * right, columns - 1) * p.step];
#pragma unroll
    for (int i = 0; i < READS; i++) sh->tile[row + i * down][column + i * right] = read[i];
}

template <typename Element>
FV_DEVICE void write_tile(Element *to, int64_t width, const copy_shared<Element> *sh, int rows, int columns) {
    constexpr int CHUNK = sizeof(uint4) / sizeof(Element);
    for (int at = (int)threadIdx.x * CHUNK; at < rows * COLUMNS; at += THREADS * CHUNK) {
        const int row = at / COLUMNS, column = at % COLUMNS;
        if (width % CHUNK != 0) {
            for (int i = column; i < min(column + CHUNK, columns); i++)
                to[row * width + i] = sh->tile[row][i];
        } else if (column < columns) {
            const uint32_t *words = (const uint32_t *)&sh->tile[row][column];
            *(uint4 *)&to[row * width + column] = make_uint4(words[0], words[1], words[2], words[3]);
        }
    }
}

template <typename Element>
FV_KERNEL(THREADS, 4)
copy_tiles(FV_PARAMS(copy_params) p) {
    auto *sh = (copy_shared<Element> *)fv_shared_memory();
    const int64_t row = (int64_t)(blockIdx.x / p.tiles_in_a_row) * ROWS,
                  column = (int64_t)(blockIdx.x % p.tiles_in_a_row) * COLUMNS;
    const int rows = (int)fv_min(p.rows - row, ROWS), columns = (int)fv_min(p.width - column, COLUMNS);
    if ((int)threadIdx.x < rows)
        sh->starts[threadIdx.x] = fv_element_offset(&p.from, (row + threadIdx.x) * p.width + column);
    __syncthreads();
    read_tile(p, sh, rows, columns);
    __syncthreads();
    write_tile((Element *)p.to + row * p.width + column, p.width, sh, rows, columns);
}

template <typename Element>
static fv_status launch(const copy_params &p, const fv_call *call) {
    return fv_launch(copy_tiles<Element>, fv_ceil_div(p.rows, ROWS) * p.tiles_in_a_row, THREADS,
                     sizeof(copy_shared<Element>), call, p);
}

/* Rows hold numbers of at most 4 bytes. */
fv_status fv_gpu_copy(const fv_tensor *from, void *contiguous, const fv_call *call) {
    const int last = from->ndim - 1, bytes = fv_dtype_bytes(from->dtype);
    const int64_t width = from->shape[last], step = from->stride[last];
    const bool across = last > 0 && from->shape[last - 1] > 1 && llabs(from->stride[last - 1]) < llabs(step);
    const copy_params p = {*from, contiguous, fv_element_count(from) / width,
                           width, step,       (int)fv_ceil_div(width, COLUMNS),
                           across};
    return bytes == 1   ? launch<uint8_t>(p, call)
           : bytes == 2 ? launch<uint16_t>(p, call)
                        : launch<uint32_t>(p, call);
}
