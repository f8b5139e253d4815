/* The product of two FP4 matrices in 8-bit integers, for instruction sets that multiply bytes. It takes 11
 * instructions for what takes 16 multiply-adds in float32, and more of the processor's ports can run them.
 *
 * Twice an E2M1 value is an integer from -12 to 12, so the sum over a block of 16 is exact in 16 bits. One
 * factor must be unsigned: the left has 12 added, and the right carries what takes that out again. Within a
 * block both sides put the low nibbles of four bytes first, and then their high ones. */
#pragma once

#include "cpu/vector/gemm.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

/* The sums of neighbouring products of unsigned and signed bytes. */
INLINE shorts multiply_bytes(words unsigned_bytes, words signed_bytes);
/* The sums of neighbouring shorts. */
INLINE ints add_shorts(shorts x);
/* table[i] for each byte i, which is below 16. */
INLINE words look_up(const int8_t table[16], words indices);

enum { FP4_DEPTH = 1024, FP4_BLOCK = 16, FP4_BLOCKS = FP4_DEPTH / FP4_BLOCK, FP4_OFFSET = 12, FP4_ROWS = 6 };

typedef struct {
    uint32_t codes[2][2 * FP4_BLOCKS]; /* from the low nibbles of each four bytes, and from the high ones */
    float scales[FP4_BLOCKS];
} fp4_row;

/* A block of a vector of columns. */
typedef struct {
    words codes[4];
    floats scale, correction;
} fp4_columns;

_Static_assert(sizeof(fp4_row) <= FV_CODED_ROW_BYTES &&
                   sizeof(fp4_columns) * FP4_BLOCKS / LANES <= FV_CODED_ROW_BYTES,
               "a packed row has room");

static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t doubled_and_offset[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* Copies a row's codes, with zeros up to a whole vector, and decodes the scale of each 16. */
INLINE void read_fp4_row(uint32_t *codes, float *scales, const fv_scaled_matrix *m, const float *scale_values,
                         int64_t row, int64_t k, int depth) {
    const int bytes = depth / 2, shift = m->block_length == FP4_BLOCK ? 0 : 1;
    if (bytes % sizeof(words)) store((char *)codes + bytes / sizeof(words) * sizeof(words), (floats){0});
    memcpy(codes, fv_codes_at(m, row, k), (size_t)bytes);
    const uint8_t *first = fv_scale_at(m, row, k / m->block_length);
    for (int64_t block = 0; block * FP4_BLOCK < depth; block++) {
        const uint8_t code = first[fv_blocked_offset(0, block >> shift, 0)];
        /* A block of zeros has the least scale, which in E8M0 is subnormal and would slow every product. */
        const bool zeros = !code && !((codes[2 * block] | codes[2 * block + 1]) & 0x77777777);
        scales[block] = zeros ? 0.0f : scale_values[code];
    }
}

INLINE void decode_scales(float values[256], int32_t dtype) {
    for (uint32_t code = 0; code < 256; code++) values[code] = fv_decode(dtype, code);
}

INLINE void pack_fp4_rows(fp4_row *to, const fv_scaled_matrix *m, const float *scale_values, int64_t first,
                          int rows, int64_t k, int depth) {
    for (int i = 0; i < rows; i++) {
        fp4_row *row = to + i;
        fv_prefetch(fv_codes_at(m, first + fv_min(i + 16, rows - 1), k), depth / 2);
        read_fp4_row(row->codes[0], row->scales, m, scale_values, first + i, k, depth);
        for (int j = 0; j * 8 < depth; j += LANES) {
            const words pairs = (words)load(row->codes[0] + j);
            store(row->codes[0] + j, (floats)look_up(doubled_and_offset, pairs & 0x0f0f0f0f));
            store(row->codes[1] + j, (floats)look_up(doubled_and_offset, pairs >> 4 & 0x0f0f0f0f));
        }
    }
}

KERNEL void pack_fp4_left(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                          int depth) {
    float scale_values[256];
    decode_scales(scale_values, m->scale_dtype);
    pack_fp4_rows(to, m, scale_values, first, rows, k, depth);
}

/* Fills in the scale and the correction. `excess` is what the left factor's offset adds to a block's sum. */
typedef void fp4_scaler(fp4_columns *c, floats scale, ints excess);

INLINE void pack_fp4_columns(fp4_scaler *set_scale, void *to, const fv_scaled_matrix *m, int64_t first,
                             int rows, int64_t k, int depth) {
    float scale_values[256];
    decode_scales(scale_values, m->scale_dtype);
    const int blocks = (int)fv_ceil_div(depth, FP4_BLOCK);
    struct {
        uint32_t codes[2 * FP4_BLOCKS];
        float scales[FP4_BLOCKS];
    } read[LANES] = {0};
    floats codes[2 * FP4_BLOCKS], scales[FP4_BLOCKS];
    for (int i = 0; i < rows; i += LANES) {
        const int count = (int)fv_min(rows - i, LANES), pitch = sizeof *read / sizeof(float);
        for (int lane = 0; lane < count; lane++) {
            fv_prefetch(fv_codes_at(m, first + fv_min(i + lane + 16, rows - 1), k), depth / 2);
            read_fp4_row(read[lane].codes, read[lane].scales, m, scale_values, first + i + lane, k, depth);
        }
        load_transposed(FV_FLOAT32, (fv_block){(float *)codes, 2 * blocks, count, LANES},
                        &(fv_rows){read->codes, FV_FLOAT32, count, 2 * blocks, pitch, NULL});
        load_transposed(FV_FLOAT32, (fv_block){(float *)scales, blocks, count, LANES},
                        &(fv_rows){read->scales, FV_FLOAT32, count, blocks, pitch, NULL});
        for (int block = 0; block < blocks; block++) {
            fp4_columns *c = (fp4_columns *)to + i / LANES * blocks + block;
            shorts excess = {0};
            UNROLL for (int j = 0; j < 4; j++) {
                c->codes[j] = look_up(doubled, (words)codes[2 * block + j / 2] >> j % 2 * 4 & 0x0f0f0f0f);
                excess += multiply_bytes((words){0} + FP4_OFFSET * 0x01010101u, c->codes[j]);
            }
            set_scale(c, scales[block], add_shorts(excess));
        }
    }
}

/* A quarter of the block's scale undoes both doublings. */
KERNEL void set_fp4_scale(fp4_columns *c, floats scale, ints excess) {
    c->scale = 0.25f * scale;
    c->correction = -__builtin_convertvector(excess, floats) * c->scale;
}

KERNEL void pack_fp4_right(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                           int depth) {
    pack_fp4_columns(set_fp4_scale, to, m, first, rows, k, depth);
}

INLINE void fp4_microkernel(int rows, float *product, int64_t pitch, const fp4_row *left,
                            const fp4_columns *right, int blocks, bool add) {
    floats sums[FP4_ROWS];
    UNROLL for (int r = 0; r < rows; r++) { sums[r] = add ? load(product + r * pitch) : (floats){0}; }
    for (int64_t block = 0; block < blocks; block++) {
        const fp4_columns c = right[block];
        UNROLL for (int r = 0; r < rows; r++) {
            shorts parts[4];
            UNROLL for (int j = 0; j < 4; j++) {
                parts[j] = multiply_bytes(
                    (words)repeat((const float *)&left[r].codes[j % 2][2 * block + j / 2], 1), c.codes[j]);
            }
            const floats dots =
                __builtin_convertvector(add_shorts((parts[0] + parts[1]) + (parts[2] + parts[3])), floats);
            sums[r] = multiply_add(multiply_add(dots, c.scale, c.correction), splat(left[r].scales[block]),
                                   sums[r]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) { store(product + r * pitch, sums[r]); }
}

KERNEL void multiply_fp4(fv_block product, const void *left, int first_row, const void *right, int depth,
                         bool add, fv_destination to) {
    const int blocks = (int)fv_ceil_div(depth, FP4_BLOCK);
    for (int row = 0, count; row < product.rows; row += count) {
        const fp4_row *rows = (const fp4_row *)left + first_row + row;
        count = product.rows - row >= FP4_ROWS ? FP4_ROWS : 1;
        const fv_block sums = fv_row_sums(product, row, count, add, to);
        const fv_destination own = fv_destination_at(to, row, 0);
        for (int column = 0; column < product.columns; column += LANES) {
            const fp4_columns *columns = (const fp4_columns *)right + column / LANES * blocks;
            fv_prefetch_destination(own, count, column, LANES);
            if (count == FP4_ROWS)
                fp4_microkernel(FP4_ROWS, sums.data + column, sums.pitch, rows, columns, blocks, add);
            else
                fp4_microkernel(1, sums.data + column, sums.pitch, rows, columns, blocks, add);
        }
        deliver_rows(own, sums);
    }
}

static const fv_coded_gemm fp4_gemm = {pack_fp4_left, pack_fp4_right, multiply_fp4,
                                       FP4_DEPTH,     4 * FP4_ROWS,   sizeof(fp4_row)};
