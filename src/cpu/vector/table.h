/* All of the vector code, and the initialiser of its fv_kernels. */
#pragma once

#include "cpu/vector/blocks.h"
#include "cpu/vector/dense.h"
#include "cpu/vector/gemm.h"
#include "cpu/vector/glu.h"
#include "cpu/vector/pool.h"
#include "cpu/vector/selection.h"
#include "cpu/vector/softmax.h"

#define VECTOR_KERNELS .narrow = narrow, ALL_BUT_NARROW
#define ALL_BUT_NARROW                                                                                       \
    .lanes = LANES, .gemm = &float32_gemm, .folding_gemm = &folding_gemm, .widen = widen,                    \
    .deliver = deliver, .add_scaled = add_scaled, .dot = dot, .scatter_add = scatter_add,                    \
    .softmax = softmax, .softmax_gradient = softmax_gradient, .record_gradient = record_gradient,            \
    .weigh_heads = weigh_heads, .relu_gradient = relu_gradient, .pool = pool,                                \
    .pool_gradient = pool_gradient, .admit = admit, .keep_best = keep_best,                                  \
    .add_exponentials = add_exponentials, .add_mass = add_mass, .gate_heads = gate_heads,                    \
    .transpose = transpose, .hadamard = hadamard, .largest = largest, .encode = encode,                      \
    .encode_row = encode_row, .expand = expand, .glu = glu, .keep_remainders = keep_remainders
