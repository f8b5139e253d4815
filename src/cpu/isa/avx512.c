/* Kernels for x86 with AVX-512, and with its BF16 extension or AMX as well. */
#include "cpu/isa/sets.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define WIDE 4
#define AVX512_FEATURES "avx512f,avx512bw,avx512dq,avx512vl,fma,bmi"
#define TARGET __attribute__((target(AVX512_FEATURES)))
#include "cpu/vector/fp4.h"
#include "cpu/vector/table.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }

INLINE void interleave(floats a, floats b, floats *low, floats *high) {
    const ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = _mm512_permutex2var_ps(a, (__m512i)order, b);
    *high = _mm512_permutex2var_ps(a, (__m512i)(order + 8), b);
}

INLINE floats repeat(const float *from, int count) {
    if (count == 1) return splat(*from);
    if (count == 2) return (floats)_mm512_broadcastq_epi64(_mm_loadl_epi64((const void *)from));
    return _mm512_broadcast_f32x4(_mm_loadu_ps(from));
}

INLINE floats add_pairs(floats x) {
    const ints evens = {0, 2, 4, 6, 8, 10, 12, 14, 0, 2, 4, 6, 8, 10, 12, 14};
    return _mm512_permutexvar_ps((__m512i)evens, x + _mm512_movehdup_ps(x));
}

INLINE unsigned lane_bits(ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE words load_bytes(const void *from) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE words load_halves(const void *from) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE floats load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE halves to_float16(floats x) { return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE shorts multiply_bytes(words unsigned_bytes, words signed_bytes) {
    return (shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

INLINE ints add_shorts(shorts x) { return (ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }

INLINE words look_up(const int8_t table[16], words indices) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                      (__m512i)indices);
}

const fv_kernels fv_avx512_kernels = {.name = "avx512", .fp4_gemm = &fp4_gemm, VECTOR_KERNELS};

#ifdef FV_AMX
#include "cpu/isa/bf16_codes.h"
#include "cpu/isa/vnni_fp4.h"

const fv_kernels fv_avx512bf16_kernels = {.name = "avx512bf16",
                                          .bf16_gemm = &paired_gemm,
                                          .fp4_gemm = &vnni_fp4_gemm,
                                          .band_gemm = &paired_coded_gemm,
                                          .narrow = narrow_in_pairs,
                                          ALL_BUT_NARROW};

#include "cpu/isa/amx_codes.h"
#include "cpu/isa/amx_parts.h"

const fv_kernels fv_amx_kernels = {.name = "amx",
                                   .bf16_gemm = &amx_gemm,
                                   .split_gemm = &split_gemm,
                                   .fp4_gemm = &amx_coded_gemm,
                                   .band_gemm = &amx_coded_gemm,
                                   VECTOR_KERNELS};
#endif
#endif
