/* A warp's matrix product on any chip since Ampere:  d[16, 8] += a[16, 16] * b[16, 8],  in a 16-bit TYPE.
 *
 * With g = lane / 4 and c = 2 * (lane % 4), a lane holds these pairs of neighbours:
 *
 *     a[2 * j + i]            row g + 8 * i, columns 8 * j + c and the next
 *     b0, b1                  column g, rows c and the next; the same 8 rows on
 *     d[2 * i], d[2 * i + 1]  row g + 8 * i, columns c and the next */
#pragma once

#include "gpu/ptx/launch.cuh"

#define FV_MMA(type)                                                                                         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <int TYPE>
FV_DEVICE void fv_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    static_assert(TYPE == FV_BFLOAT16 || TYPE == FV_FLOAT16, "no such type");
    if constexpr (TYPE == FV_BFLOAT16)
        FV_MMA("bf16");
    else
        FV_MMA("f16");
}
