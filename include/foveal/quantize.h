/* Quantisation.
 *
 * A block-scaled value is its code times its block's scale times a global scale. The types of the data and of
 * the scales name the format:
 *
 *     NVFP4   E2M1 data           E4M3 scales   blocks of V = 16
 *     MXFP4   E2M1 data           E8M0 scales   blocks of V = 32
 *     MXFP8   E4M3 or E5M2 data   E8M0 scales   blocks of V = 32
 *
 * Blocks run along the last axis, K. To quantise along the other, pass the transposed view: either is read at
 * full speed. Tensors marked "either major" are contiguous, or are so with their last two axes swapped.
 *
 * The blocked layout, which the grouped GEMMs read, pads an [R,C] matrix of scales with zeros to Rp, a
 * multiple of 128, by Cp, a multiple of 4, and puts scale [r,c] at byte
 *
 *     ((r / 128) * (Cp / 4) + c / 4) * 512 + (r % 32) * 16 + (r / 32 % 4) * 4 + c % 4
 *
 * With `ends`, K counts tokens, and expert e has those from ends[e-1] up to ends[e]. Each end is clamped to
 * lie between the one before it and K. In the quantised tensor each expert's tokens are padded with zeros to
 * a multiple of 4 V, and its scales are blocked on their own: a weight gradient's operand. */
#ifndef FOVEAL_QUANTIZE_H
#define FOVEAL_QUANTIZE_H

#include "foveal/base.h"

/* A matrix, or B of them, in float32 or 16 bits. */
typedef struct {
    fv_tensor x;    /* [B,R,K]. For fv_dequantize, the output: either major */
    fv_tensor ends; /* [E] int32 or int64; optional. Tokens past the last are ignored */
    /* Nonzero: each 16 values along K, padded with zeros, are multiplied by H[i,j] = (-1)^popcount(i & j) / 4
     * and rounded to bfloat16. Bit i of `hadamard_signs` negates value i first. */
    int32_t hadamard, hadamard_signs;
} fv_unquantized;

/* Its quantised form, of Kq >= K values a row. Those past K are zeros. With ends, Kq is a multiple of 4 V,
 * and what does not fit is dropped; K + E * (4 V - 1) values always have room. */
typedef struct {
    fv_tensor data;   /* [B,R,Kq], either major; E2M1: [B,R,Kq/2], contiguous */
    fv_tensor scales; /* [B,Rp,Cp] contiguous, where C = ceil(Kq / V); or [B,R,C] with `plain_scales` */
    /* [B,R,E] float32, where an extent of 1 is shared along that axis; optional, 1 by default */
    fv_tensor global_scale;
    int32_t block_length; /* 0 for the format's own. E2M1 data with E8M0 scales may also have 16 */
    int32_t plain_scales;
    int32_t ragged; /* nonzero: contiguous `data` holds each expert's [R, tokens] matrix after the last's */
} fv_quantized;

/* The largest magnitude, or NaN if there is one; 0 for nothing. */
typedef struct {
    size_t size;
    fv_unquantized in;
    fv_tensor amax; /* output [B,R,E] float32, where an extent of 1 takes in that whole axis */
} fv_amax_args;

FV_API fv_status fv_amax_plan(const fv_amax_args *args, fv_plan *plan);
FV_API fv_status fv_amax(const fv_amax_args *args, void *work, size_t bytes, void *stream);

/* With an encode scale g, and Q = 6, 448 or 128 for E2M1, E4M3 or E5M2 data, in float32:
 *
 *     scale = round(max|x| * (g * (1 / Q)))      E4M3: to nearest even; E8M0: up
 *     code = round(x * (1 / (scale * (1 / g))))  to nearest even
 *     global_scale = 1 / g
 *
 * Roundings saturate. A block that holds an infinity or a NaN gets a NaN scale. */
typedef struct {
    size_t size;
    fv_unquantized in;
    /* g, shaped as global_scale is; optional. Without it g is 1, unless out.global_scale is present: then it
     * is NVFP4's 6 * 448 / amax, at most 2^100, with the amax of the values that share each global scale. */
    fv_tensor encode_scale;
    fv_quantized out;
    fv_tensor padded_ends; /* output [E] int32: each expert's end in `out`; optional */
} fv_quantize_args;

FV_API fv_status fv_quantize_plan(const fv_quantize_args *args, fv_plan *plan);
FV_API fv_status fv_quantize(const fv_quantize_args *args, void *work, size_t bytes, void *stream);

/* fv_quantize along both axes, as the products of a layer need their operands. The results are those of two
 * calls. If R is x's contiguous axis, and `swapped` is contiguous too, a GPU's passes over x serve both. */
typedef struct {
    size_t size;
    fv_unquantized in;
    fv_tensor encode_scale; /* [B or 1,1,1], as both global scales then are; optional */
    fv_quantized out;
    fv_tensor padded_ends;
    fv_quantized swapped; /* of x as [B,K,R], with no ends and no transform, in the format of `out` */
} fv_quantize_twice_args;

FV_API fv_status fv_quantize_twice_plan(const fv_quantize_twice_args *args, fv_plan *plan);
FV_API fv_status fv_quantize_twice(const fv_quantize_twice_args *args, void *work, size_t bytes,
                                   void *stream);

/* Undoes fv_quantize: code * scale * global_scale in float32, the inverse transform, and no padding. Tokens
 * past the last end become zeros. */
typedef struct {
    size_t size;
    fv_quantized in;
    fv_unquantized out;
} fv_dequantize_args;

FV_API fv_status fv_dequantize_plan(const fv_dequantize_args *args, fv_plan *plan);
FV_API fv_status fv_dequantize(const fv_dequantize_args *args, void *work, size_t bytes, void *stream);

/* The transform alone, rounded once. K is a multiple of 16. */
typedef struct {
    size_t size;
    fv_tensor x;   /* [B,R,K] float32 or 16-bit */
    int32_t signs; /* as hadamard_signs */
    fv_tensor out; /* output [B,R,K] float32 or 16-bit: either major */
} fv_hadamard_transform_args;

FV_API fv_status fv_hadamard_transform_plan(const fv_hadamard_transform_args *args, fv_plan *plan);
FV_API fv_status fv_hadamard_transform(const fv_hadamard_transform_args *args, void *work, size_t bytes,
                                       void *stream);

/* Moves scales, which are E4M3, E8M0 or bytes, into the blocked layout or out of it. */
typedef struct {
    size_t size;
    fv_tensor plain;   /* [B,R,C]; the output with `inverse` */
    fv_tensor blocked; /* [B,Rp,Cp] contiguous; the output without it */
    int32_t inverse;
} fv_block_scales_args;

FV_API fv_status fv_block_scales_plan(const fv_block_scales_args *args, fv_plan *plan);
FV_API fv_status fv_block_scales(const fv_block_scales_args *args, void *work, size_t bytes, void *stream);

/* E4M3 with one float32 scale for each row, max|x| / 448, as the indexer takes its inputs. The scale is at
 * least 2^-126, and NaN for a row that holds an infinity or a NaN. */
typedef struct {
    size_t size;
    fv_tensor x;          /* [T,H,D] rows: float32 or 16-bit; D is a multiple of 8 */
    int32_t power_of_two; /* nonzero: scales are rounded up to powers of two */
    fv_tensor data;       /* output [T,H,D] rows: E4M3 */
    fv_tensor scales;     /* output [T,H] float32 */
} fv_quantize_rows_args;

FV_API fv_status fv_quantize_rows_plan(const fv_quantize_rows_args *args, fv_plan *plan);
FV_API fv_status fv_quantize_rows(const fv_quantize_rows_args *args, void *work, size_t bytes, void *stream);

#endif
