/* Decodes a stage of FP4 or FP8 from shared memory into the left operands of four tensor-core steps.
 *
 * Lane l takes the 16 values from 16 * (l % 4) of rows l / 4 and l / 4 + 8, which share a scale, and pairs
 * them as is cheapest. That shuffles the 64 values of a stage. The right operand is expanded by this same
 * code, so it is shuffled alike, and the sums are the same. */
#pragma once

#include "gpu/ptx/math.cuh"
#include "gpu/ptx/matrix.cuh"
#include "ops/grouped_gemm/gpu_slab.cuh"

/* A code's sign and magnitude, put in their places in a bfloat16, give its value times a power of two, which
 * `unbias` undoes. That holds for subnormal codes too. An E4M3 scale has room to do that itself, but for
 * FV_E4M3_SHORTFALL, which saves a multiplication. */
struct fv_decoder {
    uint32_t spread, places,
        unbias;          /* an FP8 code, extended with its sign, times `spread`, has its bits in `places` */
    uint32_t to_special; /* added to four codes, it flips the sign of any that is not finite */
    bool transposed, short_blocks, e4m3_scales;
    int lane;
};

/* A power of two, twice. */
FV_RULE constexpr uint32_t fv_power_pair(int exponent) { return (uint32_t)(127 + exponent) * 0x800080u; }

template <int BITS>
FV_DEVICE fv_decoder fv_decoder_of(int32_t codes, int32_t scales, const fv_layout &layout, int lane) {
    const int32_t dtype = codes == FV_FLOAT8_E4M3 ? FV_FLOAT8_E4M3 : FV_FLOAT8_E5M2;
    const fv_small_float f = fv_small_float_of(BITS == 4 ? (int32_t)FV_FLOAT4_E2M1X2 : dtype);
    const uint32_t spread = 0x80u >> f.mantissa_bits;
    return {spread,
            (0x8000 | 0x7f * spread) * 0x10001u,
            fv_power_pair(127 - (int)f.bias),
            (0x7f - f.largest_code) * 0x1010101u,
            BITS == 8 && layout.transposed,
            BITS == 4 && layout.block_length == 16,
            BITS == 4 && scales == FV_FLOAT8_E4M3,
            lane};
}

/* A thread's share of 16 rows. */
template <int BITS>
struct fv_codes {
    uint32_t words[2][BITS / 2];
    uint32_t scales; /* of its two rows, as bfloat16 */
};

/* Transposed codes reach their lanes in three moves, each on the half of the words that two steps decode.
 *
 * ldmatrix moves pairs of bytes, which leaves lane l with rows 2 * (l / 4) and the next. Odd quarters take
 * their matrices in another order, which halves bank conflicts. */
FV_DEVICE void fv_load_transposed(const char *stage, int band, int lane, int half, uint32_t (&words)[2][4]) {
    const int line = 16 * (lane % 8 / 2) + 8 * half + 2 * (lane / 8 ^ lane / 2 % 2) + lane % 2;
    uint32_t m[4];
    fv_load_matrices<true>(m, fv_shared_address(stage) + fv_swizzle(line, band));
#pragma unroll
    for (int i = 0; i < 4; i++) words[i % 2][2 * half + i / 2] = m[i];
}

/* Two shuffles of each word then bring a lane its own rows, but in every other quad the second one first. */
FV_DEVICE void fv_trade_transposed(int lane, int half, uint32_t (&words)[2][4]) {
    const int source = lane / 8 * 4 + lane % 4 + (lane & 4 ? 16 : 0);
    const uint32_t first = (lane < 16 ? 0x6420 : 0x7531) ^ (lane & 1 ? 0x4444 : 0);
#pragma unroll
    for (int w = 2 * half; w < 2 * half + 2; w++) {
        const uint32_t low = words[0][w], high = words[1][w];
        words[0][w] = __shfl_sync(~0u, __byte_perm(low, high, first), source);
        words[1][w] = __shfl_sync(~0u, __byte_perm(low, high, first ^ 0x1111), source ^ 16);
    }
}

FV_DEVICE void fv_order_transposed(int lane, int half, uint32_t (&words)[2][4]) {
#pragma unroll
    for (int w = 2 * half; w < 2 * half + 2; w++) {
        const uint32_t x = words[0][w], y = words[1][w];
        words[0][w] = lane & 4 ? y : x, words[1][w] = lane & 4 ? x : y;
    }
}

/* Rows 16 * band and on. */
template <int BITS>
FV_DEVICE void fv_read_words(const fv_decoder &d, const char *stage, int band,
                             uint32_t (&words)[2][BITS / 2]) {
    if constexpr (BITS == 8) {
#pragma unroll
        for (int half = 0; half < 2 && d.transposed; half++) {
            fv_load_transposed(stage, band, d.lane, half, words);
            fv_trade_transposed(d.lane, half, words);
            fv_order_transposed(d.lane, half, words);
        }
        if (d.transposed) return;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const char *own = stage + (64 * band + 32 * i + d.lane) * 2 * BITS;
        if constexpr (BITS == 4) {
            const uint2 v = *(const uint2 *)own;
            words[i][0] = v.x, words[i][1] = v.y;
        } else {
            const uint4 v = *(const uint4 *)own;
            words[i][0] = v.x, words[i][1] = v.y, words[i][2] = v.z, words[i][3] = v.w;
        }
    }
}

/* Where in a tile of scales the thread's start, if its warp has the 16 rows from `row` on. */
FV_DEVICE uint32_t fv_own_scales(const fv_decoder &d, int row) {
    return fv_scale_word(row + d.lane / 4) + d.lane % 4 / (d.short_blocks ? 1 : 2);
}

/* The codes of the thread's two scales in stage number `index`. */
FV_DEVICE uint2 fv_read_scales(const fv_decoder &d, const char *start, int index) {
    const uint8_t *own = (const uint8_t *)start + (d.short_blocks ? 0 : 2 * (index & 1));
    return make_uint2(own[0], own[fv_scale_word(8)]);
}

FV_DEVICE uint32_t fv_multiply_pairs(uint32_t a, uint32_t b) {
    return fv_fma_pairs<FV_BFLOAT16>(a, b, 0x80008000);
}

/* `depth` is what is left of the matrix's, from this stage on. The scales past it are padding, and become
 * 0. */
FV_DEVICE uint32_t fv_decode_scales(const fv_decoder &d, uint2 codes, int depth) {
    uint32_t both;
    if (d.e4m3_scales) {
        const uint32_t pair = codes.x + (codes.y << 16), size = pair & 0x007f007f;
        both = fv_multiply_pairs(pair * 256 - size * 240, fv_power_pair(120));
        both = fv_multiply_pairs(both, fv_power_pair(126 - FV_E4M3_SHORTFALL));
        both |= ((size + 0x00010001) & 0x00800080) / 2 * 0x1ff;
    } else {
        /* Code 0 is a subnormal, and code 255 must be NaN where the shift makes it infinite. */
        both = __vmaxu2((codes.x << 7) + (codes.y << 23), 0x00400040);
        both = fv_fma_pairs<FV_BFLOAT16>(both, 0, both);
    }
    return 16 * (d.lane % 4) < depth ? both : 0;
}

/* No sum with a code that is not finite is finite, and making it NaN costs less than decoding the code. */
FV_DEVICE void fv_note_specials(const fv_decoder &d, uint32_t word, uint32_t *notes) {
    *notes |= (word + d.to_special) ^ word;
}

FV_DEVICE bool fv_has_specials(uint32_t notes) { return notes & 0x80808080; }

/* Rows 16 * band and on of stage number `index`. A code that is not finite makes its
 * scale NaN. */
template <int BITS>
FV_DEVICE fv_codes<BITS> fv_read_codes(const fv_decoder &d, const char *stage, const char *scales, int band,
                                       int index, int depth) {
    fv_codes<BITS> codes;
    fv_read_words<BITS>(d, stage, band, codes.words);
    codes.scales = fv_decode_scales(d, fv_read_scales(d, scales + fv_own_scales(d, 16 * band), index),
                                    depth - index * FV_STAGE_DEPTH);
#pragma unroll
    for (int i = 0; BITS == 8 && i < 2; i++) {
        uint32_t notes = 0;
#pragma unroll
        for (int w = 0; w < BITS / 2; w++) fv_note_specials(d, codes.words[i][w], &notes);
        if (fv_has_specials(notes)) codes.scales |= 0x7fffu << 16 * i;
    }
    return codes;
}

/* Pair number `pair` of a thread's eight in a row, before its scale. */
template <int BITS>
FV_DEVICE uint32_t fv_decode_pair(const fv_decoder &d, const uint32_t *words, int pair) {
    uint32_t bits;
    if constexpr (BITS == 4) {
        /* One multiplication puts a copy of each nibble under the sign, and one under the magnitude. */
        const uint32_t word = words[pair / 4] >> (pair & 2 ? 8 : 0);
        bits = (pair & 1 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040) & 0x81c081c0;
    } else {
        bits = fv_extend_bytes(words[pair / 2], pair % 2) * d.spread & d.places;
    }
    return d.e4m3_scales ? bits : fv_multiply_pairs(bits, d.unbias);
}

template <int BITS>
FV_DEVICE void fv_decode_step(const fv_decoder &d, const fv_codes<BITS> &codes, int step, uint32_t (&a)[4]) {
    const __nv_bfloat162 scales = fv_pair<FV_BFLOAT16>(codes.scales);
#pragma unroll
    for (int r = 0; r < 4; r++)
        a[r] = fv_multiply_pairs(
            fv_decode_pair<BITS>(d, codes.words[r % 2], 2 * step + r / 2),
            fv_pair_bits<FV_BFLOAT16>(r % 2 ? __high2bfloat162(scales) : __low2bfloat162(scales)));
}
