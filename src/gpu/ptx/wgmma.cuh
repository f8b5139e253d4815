/* Hopper's warpgroup matrix product:  d[64, N] (+)= a[64, k] * b[k, N],  where k is 32 bytes of TYPE.
 *
 * Thread 32 * w + l of the warpgroup holds, in d[4 * j + 2 * i + c], the element at row 16 * w + l / 4 + 8 *
 * i and column 8 * j + 2 * (l % 4) + c. An operand in shared memory is given by a descriptor. It is stored
 * with k contiguous, or, if TRANSPOSE is set (16-bit types only), with its other axis contiguous. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* Before the first wgmma, and between other writes of its registers and a wgmma that uses them. */
FV_DEVICE void fv_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FV_DEVICE void fv_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
FV_DEVICE void fv_wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving uses of an accumulator across a fence or a wait. */
template <int COUNT>
FV_DEVICE void fv_wgmma_pin(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

/* Readies an accumulator for a first wgmma that does not accumulate. Unless it is cleared, ptxas keeps its
 * registers free from the start of the kernel. */
template <bool CLEAR, int COUNT>
FV_DEVICE void fv_wgmma_claim(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if constexpr (CLEAR)
            d[i] = 0.0f;
        else
            asm volatile("" : "=f"(d[i]));
    }
    fv_wgmma_pin(d);
}

// clang-format off
#define FV_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FV_D32(i) FV_D8(i), FV_D8(i + 8), FV_D8(i + 16), FV_D8(i + 24)
#define FV_OPERANDS_32 FV_D8(0), FV_D8(8)
#define FV_OPERANDS_64 FV_D32(0)
#define FV_OPERANDS_96 FV_D32(0), FV_D8(32), FV_D8(40)
#define FV_OPERANDS_128 FV_D32(0), FV_D32(32)
#define FV_OPERANDS_192 FV_D32(0), FV_D32(32), FV_D32(64)
#define FV_OPERANDS_256 FV_D32(0), FV_D32(32), FV_D32(64), FV_D32(96)

#define FV_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FV_FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define FV_FIRST_30 FV_FIRST_10 FV_TEN(1) FV_TEN(2)
#define FV_FIRST_60 FV_FIRST_30 FV_TEN(3) FV_TEN(4) FV_TEN(5)
#define FV_FIRST_120 FV_FIRST_60 FV_TEN(6) FV_TEN(7) FV_TEN(8) FV_TEN(9) FV_TEN(10) FV_TEN(11)
#define FV_NAMES_32 FV_FIRST_10 ",%10,%11,%12,%13,%14,%15"
#define FV_NAMES_64 FV_FIRST_30 ",%30,%31"
#define FV_NAMES_96 FV_FIRST_30 FV_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FV_NAMES_128 FV_FIRST_60 ",%60,%61,%62,%63"
#define FV_NAMES_192 FV_FIRST_60 FV_TEN(6) FV_TEN(7) FV_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define FV_NAMES_256 FV_FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define FV_WGMMA(n, types, accumulate, rest, ...)                                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #accumulate ", 0;\n"                                    \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" FV_NAMES_##n "}, " rest ";\n}"             \
                 : FV_OPERANDS_##n : __VA_ARGS__)

#define FV_WGMMA_TYPES(n, accumulate, operands, transposes, ...)                                              \
    if constexpr (N == n && TYPE == FV_BFLOAT16)                                                              \
        FV_WGMMA(n, "k16.f32.bf16.bf16", accumulate, operands ", p, 1, 1, " transposes, __VA_ARGS__);         \
    if constexpr (N == n && TYPE == FV_FLOAT16)                                                               \
        FV_WGMMA(n, "k16.f32.f16.f16", accumulate, operands ", p, 1, 1, " transposes, __VA_ARGS__);           \
    if constexpr (N == n && TYPE == FV_FLOAT8_E4M3)                                                           \
        FV_WGMMA(n, "k32.f32.e4m3.e4m3", accumulate, operands ", p, 1, 1", __VA_ARGS__)

/* The numbers are those of the asm operands that follow the accumulator's. */
#define FV_WGMMA_SHARED(n, i0, i1, i2, i3, i4)                                                                \
    FV_WGMMA_TYPES(n, i0, "%" #i1 ", %" #i2, "%" #i3 ", %" #i4, "r"((int)accumulate), "l"(a), "l"(b),         \
                   "n"((int)TRANSPOSE_A), "n"((int)TRANSPOSE_B))
#define FV_WGMMA_REGISTERS(n, i0, i1, i2, i3, i4, i5, i6)                                                     \
    FV_WGMMA_TYPES(n, i0, "{%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5, "%" #i6, "r"((int)accumulate),      \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSE_B))
// clang-format on

template <int TYPE, int N, bool TRANSPOSE_A, bool TRANSPOSE_B>
FV_DEVICE void fv_wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
    static_assert(N == 32 || N == 64 || N == 96 || N == 128 || N == 192 || N == 256, "no such width");
    FV_WGMMA_SHARED(32, 16, 17, 18, 19, 20);
    FV_WGMMA_SHARED(64, 32, 33, 34, 35, 36);
    FV_WGMMA_SHARED(96, 48, 49, 50, 51, 52);
    FV_WGMMA_SHARED(128, 64, 65, 66, 67, 68);
    FV_WGMMA_SHARED(192, 96, 97, 98, 99, 100);
    FV_WGMMA_SHARED(256, 128, 129, 130, 131, 132);
}

/* With a in registers: a[2 * j + i] holds the 4 bytes at byte 16 * j + 4 * (l % 4) of row 16 * w + l / 4 + 8
 * * i. */
template <int TYPE, int N, bool TRANSPOSE_B>
FV_DEVICE void fv_wgmma_from_registers(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b,
                                       bool accumulate) {
    static_assert(N == 32 || N == 64 || N == 128 || N == 192 || N == 256, "no such width");
    FV_WGMMA_REGISTERS(32, 16, 17, 18, 19, 20, 21, 22);
    FV_WGMMA_REGISTERS(64, 32, 33, 34, 35, 36, 37, 38);
    FV_WGMMA_REGISTERS(128, 64, 65, 66, 67, 68, 69, 70);
    FV_WGMMA_REGISTERS(192, 96, 97, 98, 99, 100, 101, 102);
    FV_WGMMA_REGISTERS(256, 128, 129, 130, 131, 132, 133, 134);
}
