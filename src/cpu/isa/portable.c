/* Kernels for any processor. The compiler maps their 128-bit vectors to SSE2, NEON or scalars. */
#include "cpu/isa/sets.h"

#define LANES 4
#ifdef __aarch64__
#include <arm_neon.h>
#define WIDE 4 /* it has 32 vector registers */
#else
#define WIDE 2
#endif
#define TARGET
#include "cpu/vector/table.h"

INLINE floats multiply_add(floats a, floats b, floats c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE floats larger(floats a, floats b) { return (floats)choose(a > b, (words)a, (words)b); }

INLINE void interleave(floats a, floats b, floats *low, floats *high) {
    *low = (floats){a[0], b[0], a[1], b[1]};
    *high = (floats){a[2], b[2], a[3], b[3]};
}

INLINE floats repeat(const float *from, int count) {
    return (floats){from[0], from[1 % count], from[2 % count], from[3 % count]};
}

INLINE floats add_pairs(floats x) {
    return (floats){x[0], x[2], x[0], x[2]} + (floats){x[1], x[3], x[1], x[3]};
}

INLINE unsigned lane_bits(ints mask) {
    words bits = (words)mask & (words){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

INLINE words load_bytes(const void *from) {
    const uint8_t *bytes = from;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE words load_halves(const void *from) {
    halves x;
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, words);
}

INLINE floats load_float16(const void *from) {
    words bits = load_halves(from), magnitude = (bits & 0x7fff) << 13;
    ints special = (bits & 0x7c00) == 0x7c00;
    words value = choose(special, magnitude | 0x7f800000, (words)from_small_float(magnitude, 15));
    return (floats)(value | (bits & 0x8000) << 16);
}

INLINE halves to_float16(floats x) {
    words magnitude = (words)x & 0x7fffffff;
    floats size = (floats)magnitude;
    words normal = (magnitude - ((127u - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last place of 0.5 is that of a float16 subnormal, so the addition does the rounding. */
    words subnormal = (words)(size + 0.5f) - (words)splat(0.5f);
    words special = 0x7c00 | ((words)((ints)magnitude > 0x7f800000) & 0x200);
    words bits = choose(size < 0x1p-14f, subnormal, choose(size < 0x1p16f, normal, special));
    return __builtin_convertvector(bits | ((words)x >> 16 & 0x8000), halves);
}

const fv_kernels fv_portable_kernels = {.name = "portable", VECTOR_KERNELS};
