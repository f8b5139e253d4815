/* Block scaling. A value is its code times its block's scale times an optional global scale. */
#pragma once

#include <float.h>

#include "rules/formats.h"

/* The values that share a scale, by default: 16 in NVFP4, whose scales are E4M3, and 32 in the MX formats. */
FV_RULE int fv_block_length(int32_t scale_dtype) { return scale_dtype == FV_FLOAT8_E4M3 ? 16 : 32; }

/* ---- The blocked layout ----
 *
 * A matrix of scales has a row for each row of data and a column for each block. It is stored in tiles of 128
 * rows by 4 columns, 512 bytes each, a row of tiles at a time. A row's four bytes in a tile are adjacent. */

enum { FV_SCALE_TILE_ROWS = 128, FV_SCALE_TILE_COLUMNS = 4, FV_SCALE_TILE_BYTES = 512 };

FV_RULE int64_t fv_padded_scale_rows(int64_t rows) { return fv_round_up(rows, FV_SCALE_TILE_ROWS); }
FV_RULE int64_t fv_padded_scale_columns(int64_t columns) {
    return fv_round_up(columns, FV_SCALE_TILE_COLUMNS);
}

FV_RULE int64_t fv_blocked_bytes(int64_t rows, int64_t columns) {
    return fv_padded_scale_rows(rows) * fv_padded_scale_columns(columns);
}

/* Where scale [row, column] lies in a matrix of so many columns, padded or not. */
FV_RULE int64_t fv_blocked_offset(int64_t row, int64_t column, int64_t columns) {
    const int64_t tile = (row >> 7) * ((columns + 3) >> 2) + (column >> 2);
    return tile * FV_SCALE_TILE_BYTES + ((row & 31) << 4 | (row >> 5 & 3) << 2 | (column & 3));
}

/* The same where blocks run along tokens and each expert's columns are blocked on their own. The expert has
 * `columns` of them from `first_column`, which is a multiple of 4, and `column` counts from there. */
FV_RULE int64_t fv_expert_blocked_offset(int64_t rows, int64_t first_column, int64_t columns, int64_t row,
                                         int64_t column) {
    return fv_padded_scale_rows(rows) * first_column + fv_blocked_offset(row, column, columns);
}

/* ---- Quantising ----
 *
 * With an encode scale g, the reciprocal of the global scale, a block is quantised in float32 as
 *
 *     scale = round(amax * (g * (1 / Q)))        code = fv_encode(x * min(1 / (scale * (1 / g)), FLT_MAX))
 *
 * in Transformer Engine's order of operations. Q is the data type's largest value, but 128 for E5M2. */

typedef struct {
    float to_scale, global_scale;
} fv_encoding;

FV_RULE fv_encoding fv_encoding_of(int32_t dtype, float encode_scale) {
    const float q = dtype == FV_FLOAT8_E5M2 ? 128.0f : fv_small_float_of(dtype).largest;
    const fv_encoding encoding = {encode_scale * (1.0f / q), 1.0f / encode_scale};
    return encoding;
}

/* The encode scale with which the largest block of an NVFP4 tensor gets the largest scale. */
FV_RULE float fv_nvfp4_encode_scale(float amax) {
    /* The limit keeps the reciprocal a normal number. */
    return amax > 0.0f && amax <= FLT_MAX ? fminf(6.0f * 448.0f / amax, 0x1p100f) : 1.0f;
}

typedef struct {
    uint32_t code;    /* of the scale */
    float multiplier; /* for the block's values, before fv_encode */
} fv_block_scale;

/* For a block whose scale has been rounded to this code and value. One that holds an infinity or a NaN gets a
 * NaN scale, so that an overflow in training stays visible. */
FV_RULE fv_block_scale fv_use_scale(int32_t scale_dtype, fv_encoding encoding, float amax, uint32_t code,
                                    float value) {
    const float wanted = amax * encoding.to_scale, multiplier = 1.0f / (value * encoding.global_scale);
    fv_block_scale s = {code, multiplier > FLT_MAX ? FLT_MAX : multiplier};
    if (!(amax <= FLT_MAX) || wanted != wanted) s.code = scale_dtype == FV_FLOAT8_E4M3 ? 0x7f : 0xff;
    return s;
}

/* E4M3 scales round to nearest and E8M0 scales round up; both saturate. Take `amax` with fv_magnitude_bits.
 */
FV_RULE fv_block_scale fv_scale_block(int32_t scale_dtype, fv_encoding encoding, float amax) {
    const float wanted = amax * encoding.to_scale;
    uint32_t code;
    if (scale_dtype == FV_FLOAT8_E4M3) {
        code = fv_encode(FV_FLOAT8_E4M3, fabsf(wanted));
    } else {
        const uint32_t bits = fv_magnitude_bits(wanted), above = (bits + 0x7fffffu) >> 23;
        code = bits <= 1u << 22 ? 0 : above < 0xfe ? above : 0xfe;
    }
    return fv_use_scale(scale_dtype, encoding, amax, code, fv_decode(scale_dtype, code));
}

/* The float32 scale of a whole row of E4M3. Its reciprocal is finite. */
FV_RULE float fv_row_scale(float amax, bool power_of_two) {
    const uint32_t least = 1u << 23, bits = fv_bits_of(amax * (1.0f / 448.0f));
    const uint32_t scale = bits < least ? least : power_of_two ? (bits + least - 1) & ~(least - 1) : bits;
    return amax <= FLT_MAX ? fv_float_of(scale) : NAN;
}

/* ---- The Hadamard transform ---- */

#define FV_HADAMARD_LENGTH 16

#if defined(__CUDA_ARCH__)
#define FV_UNROLL_RULE _Pragma("unroll")
#elif defined(__CUDACC__)
#define FV_UNROLL_RULE
#else
#define FV_UNROLL_RULE _Pragma("GCC unroll 16")
#endif

#define FV_HADAMARD_SCALE 0.25f

/* The transform without its scale. */
FV_RULE void fv_hadamard_sums(float x[FV_HADAMARD_LENGTH]) {
    FV_UNROLL_RULE for (int round = 0; round < 4; round++) {
        FV_UNROLL_RULE for (int i = 0; i < FV_HADAMARD_LENGTH; i++) {
            const int other = i | 1 << round;
            if (other == i) continue;
            const float a = x[i], b = x[other];
            x[i] = a + b;
            x[other] = a - b;
        }
    }
}

/* x = H x, where H[i,j] = (-1)^popcount(i & j) / 4, which is its own inverse. Callers round to bfloat16. */
FV_RULE void fv_hadamard(float x[FV_HADAMARD_LENGTH]) {
    FV_UNROLL_RULE for (int i = 0; i < FV_HADAMARD_LENGTH; i++) { x[i] *= FV_HADAMARD_SCALE; }
    fv_hadamard_sums(x);
}

/* Negates x[i] where `signs` has bit i. It comes before the transform, and after its inverse. */
FV_RULE void fv_flip_signs(float x[FV_HADAMARD_LENGTH], uint32_t signs) {
    FV_UNROLL_RULE for (int i = 0; i < FV_HADAMARD_LENGTH; i++) {
        x[i] = fv_float_of(fv_bits_of(x[i]) ^ signs >> i << 31);
    }
}
