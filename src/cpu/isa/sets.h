/* The kernels of each instruction set. */
#pragma once

#include "cpu/kernels.h"

extern const fv_kernels fv_portable_kernels;
#ifdef __x86_64__
extern const fv_kernels fv_avx2_kernels, fv_avx512_kernels;
#endif
