/* Vector types. The including file defines LANES, and TARGET as its functions' attribute, and then defines
 * the primitives declared here. */
#pragma once

#include <string.h>

#include "cpu/tile.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE floats multiply_add(floats a, floats b, floats c);
/* a > b ? a : b, so b if either is NaN */
INLINE floats larger(floats a, floats b);
/* a[0], b[0], a[1], b[1], ... in *low, continued in *high */
INLINE void interleave(floats a, floats b, floats *low, floats *high);
/* 1, 2 or 4 floats, repeated across the lanes. */
INLINE floats repeat(const float *from, int count);
/* x[0] + x[1], x[2] + x[3], ..., and then the same again */
INLINE floats add_pairs(floats x);
/* A bit for each lane of a comparison's result. */
INLINE unsigned lane_bits(ints mask);
INLINE words load_bytes(const void *from);
INLINE words load_halves(const void *from);
INLINE floats load_float16(const void *from);
INLINE halves to_float16(floats x);

/* Subtracting zero keeps the sign of -0, and compiles to a plain broadcast. */
INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats load(const void *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, floats x) { memcpy(to, &x, sizeof x); }

INLINE words choose(ints mask, words yes, words no) { return ((words)mask & yes) | (~(words)mask & no); }

/* Stores the transpose of a square, whose rows it overwrites, with its corner at to[row, column]. */
INLINE void store_transposed(fv_block to, int row, int column, floats rows[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        floats next[LANES];
        UNROLL for (int64_t i = 0; i < LANES / 2; i++) {
            interleave(rows[i], rows[i + LANES / 2], &next[2 * i], &next[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < LANES; i++) { rows[i] = next[i]; }
    }
    UNROLL for (int i = 0; i < LANES; i++) { store(fv_block_row(to, row + i) + column, rows[i]); }
}

/* The finite value of a small float whose sign is gone and whose mantissa is lined up with float32's.
 * No step makes a float32 subnormal, which would be slow, or zero if the caller flushes them. */
INLINE floats from_small_float(words magnitude, uint32_t bias) {
    words one = (words){0} + (1u << 23), normal = magnitude + ((127 - bias) << 23);
    floats subnormal = (floats)(normal + one) - (floats)(one * (128 - bias));
    return (floats)choose((ints)magnitude < (ints)one, (words)subnormal, normal);
}
