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
/* Applies f to the number of each register of an accumulator n wide, but for the first. */
#define FV_SUMS_32(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12) f(13) f(14) f(15)
#define FV_SUMS_40(f) FV_SUMS_32(f) f(16) f(17) f(18) f(19)
#define FV_SUMS_48(f) FV_SUMS_40(f) f(20) f(21) f(22) f(23)
#define FV_SUMS_56(f) FV_SUMS_48(f) f(24) f(25) f(26) f(27)
#define FV_SUMS_64(f) FV_SUMS_56(f) f(28) f(29) f(30) f(31)
#define FV_SUMS_72(f) FV_SUMS_64(f) f(32) f(33) f(34) f(35)
#define FV_SUMS_80(f) FV_SUMS_72(f) f(36) f(37) f(38) f(39)
#define FV_SUMS_88(f) FV_SUMS_80(f) f(40) f(41) f(42) f(43)
#define FV_SUMS_96(f) FV_SUMS_88(f) f(44) f(45) f(46) f(47)
#define FV_SUMS_104(f) FV_SUMS_96(f) f(48) f(49) f(50) f(51)
#define FV_SUMS_112(f) FV_SUMS_104(f) f(52) f(53) f(54) f(55)
#define FV_SUMS_120(f) FV_SUMS_112(f) f(56) f(57) f(58) f(59)
#define FV_SUMS_128(f) FV_SUMS_120(f) f(60) f(61) f(62) f(63)
#define FV_SUMS_136(f) FV_SUMS_128(f) f(64) f(65) f(66) f(67)
#define FV_SUMS_144(f) FV_SUMS_136(f) f(68) f(69) f(70) f(71)
#define FV_SUMS_152(f) FV_SUMS_144(f) f(72) f(73) f(74) f(75)
#define FV_SUMS_160(f) FV_SUMS_152(f) f(76) f(77) f(78) f(79)
#define FV_SUMS_168(f) FV_SUMS_160(f) f(80) f(81) f(82) f(83)
#define FV_SUMS_176(f) FV_SUMS_168(f) f(84) f(85) f(86) f(87)
#define FV_SUMS_184(f) FV_SUMS_176(f) f(88) f(89) f(90) f(91)
#define FV_SUMS_192(f) FV_SUMS_184(f) f(92) f(93) f(94) f(95)
#define FV_SUMS_200(f) FV_SUMS_192(f) f(96) f(97) f(98) f(99)
#define FV_SUMS_208(f) FV_SUMS_200(f) f(100) f(101) f(102) f(103)
#define FV_SUMS_216(f) FV_SUMS_208(f) f(104) f(105) f(106) f(107)
#define FV_SUMS_224(f) FV_SUMS_216(f) f(108) f(109) f(110) f(111)
#define FV_SUMS_232(f) FV_SUMS_224(f) f(112) f(113) f(114) f(115)
#define FV_SUMS_240(f) FV_SUMS_232(f) f(116) f(117) f(118) f(119)
#define FV_SUMS_248(f) FV_SUMS_240(f) f(120) f(121) f(122) f(123)
#define FV_SUMS_256(f) FV_SUMS_248(f) f(124) f(125) f(126) f(127)
#define FV_SUM_NAME(i) ",%" #i
#define FV_SUM_OPERAND(i) , "+f"(d[i])

#define FV_WGMMA(n, types, accumulate, rest, ...)                                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #accumulate ", 0;\n"                                    \
                 "wgmma.mma_async.sync.aligned.m64n" #n types                                                 \
                 " {%0" FV_SUMS_##n(FV_SUM_NAME) "}, " rest ";\n}"                                            \
                 : "+f"(d[0]) FV_SUMS_##n(FV_SUM_OPERAND) : __VA_ARGS__)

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
    static_assert((N == 32 || N >= 64) && N % 8 == 0 && N <= 256 && N <= 2 * COUNT, "no such width");
    FV_WGMMA_SHARED(32, 16, 17, 18, 19, 20);
    FV_WGMMA_SHARED(64, 32, 33, 34, 35, 36);
    FV_WGMMA_SHARED(72, 36, 37, 38, 39, 40);
    FV_WGMMA_SHARED(80, 40, 41, 42, 43, 44);
    FV_WGMMA_SHARED(88, 44, 45, 46, 47, 48);
    FV_WGMMA_SHARED(96, 48, 49, 50, 51, 52);
    FV_WGMMA_SHARED(104, 52, 53, 54, 55, 56);
    FV_WGMMA_SHARED(112, 56, 57, 58, 59, 60);
    FV_WGMMA_SHARED(120, 60, 61, 62, 63, 64);
    FV_WGMMA_SHARED(128, 64, 65, 66, 67, 68);
    FV_WGMMA_SHARED(136, 68, 69, 70, 71, 72);
    FV_WGMMA_SHARED(144, 72, 73, 74, 75, 76);
    FV_WGMMA_SHARED(152, 76, 77, 78, 79, 80);
    FV_WGMMA_SHARED(160, 80, 81, 82, 83, 84);
    FV_WGMMA_SHARED(168, 84, 85, 86, 87, 88);
    FV_WGMMA_SHARED(176, 88, 89, 90, 91, 92);
    FV_WGMMA_SHARED(184, 92, 93, 94, 95, 96);
    FV_WGMMA_SHARED(192, 96, 97, 98, 99, 100);
    FV_WGMMA_SHARED(200, 100, 101, 102, 103, 104);
    FV_WGMMA_SHARED(208, 104, 105, 106, 107, 108);
    FV_WGMMA_SHARED(216, 108, 109, 110, 111, 112);
    FV_WGMMA_SHARED(224, 112, 113, 114, 115, 116);
    FV_WGMMA_SHARED(232, 116, 117, 118, 119, 120);
    FV_WGMMA_SHARED(240, 120, 121, 122, 123, 124);
    FV_WGMMA_SHARED(248, 124, 125, 126, 127, 128);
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
