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
#define FV_OPERANDS_80 FV_OPERANDS_64, FV_D8(32)
#define FV_OPERANDS_96 FV_OPERANDS_80, FV_D8(40)
#define FV_OPERANDS_112 FV_OPERANDS_96, FV_D8(48)
#define FV_OPERANDS_128 FV_OPERANDS_112, FV_D8(56)
#define FV_OPERANDS_144 FV_OPERANDS_128, FV_D8(64)
#define FV_OPERANDS_160 FV_OPERANDS_144, FV_D8(72)
#define FV_OPERANDS_176 FV_OPERANDS_160, FV_D8(80)
#define FV_OPERANDS_192 FV_OPERANDS_176, FV_D8(88)
#define FV_OPERANDS_208 FV_OPERANDS_192, FV_D8(96)
#define FV_OPERANDS_224 FV_OPERANDS_208, FV_D8(104)
#define FV_OPERANDS_240 FV_OPERANDS_224, FV_D8(112)
#define FV_OPERANDS_256 FV_OPERANDS_240, FV_D8(120)

#define FV_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FV_NAMES_64 FV_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FV_NAMES_80 FV_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FV_NAMES_96 FV_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FV_NAMES_112 FV_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FV_NAMES_128 FV_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FV_NAMES_144 FV_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FV_NAMES_160 FV_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FV_NAMES_176 FV_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FV_NAMES_192 FV_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FV_NAMES_208 FV_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FV_NAMES_224 FV_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FV_NAMES_240 FV_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FV_NAMES_256 FV_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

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

/* Only the first N / 2 of d take part. */
template <int TYPE, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, int COUNT>
FV_DEVICE void fv_wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool accumulate) {
    static_assert((N == 32 || N >= 64) && N % 16 == 0 && N <= 256 && N <= 2 * COUNT, "no such width");
    FV_WGMMA_SHARED(32, 16, 17, 18, 19, 20);
    FV_WGMMA_SHARED(64, 32, 33, 34, 35, 36);
    FV_WGMMA_SHARED(80, 40, 41, 42, 43, 44);
    FV_WGMMA_SHARED(96, 48, 49, 50, 51, 52);
    FV_WGMMA_SHARED(112, 56, 57, 58, 59, 60);
    FV_WGMMA_SHARED(128, 64, 65, 66, 67, 68);
    FV_WGMMA_SHARED(144, 72, 73, 74, 75, 76);
    FV_WGMMA_SHARED(160, 80, 81, 82, 83, 84);
    FV_WGMMA_SHARED(176, 88, 89, 90, 91, 92);
    FV_WGMMA_SHARED(192, 96, 97, 98, 99, 100);
    FV_WGMMA_SHARED(208, 104, 105, 106, 107, 108);
    FV_WGMMA_SHARED(224, 112, 113, 114, 115, 116);
    FV_WGMMA_SHARED(240, 120, 121, 122, 123, 124);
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
