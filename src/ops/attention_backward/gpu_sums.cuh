/* The float32 sums that the GPU back ends add dkv and d_sink into, and the factor that they carry.
 *
 * ds is thousands of times smaller than dout, so in float16 it would lose its digits long before the
 * gradients do. p and ds are therefore multiplied by one power of two, the boost, chosen from the largest
 * dout. */
#pragma once

#include "gpu/tile/number.cuh"

struct fv_gradient_sums {
    float *dkv;          /* [N,D] */
    uint32_t *dout_peak; /* the bits of the largest finite |dout|; float16 only */
    size_t bytes;        /* of both, from dkv on */
};

fv_gradient_sums fv_take_gradient_sums(fv_arena *arena, const fv_attention_backward_args *a);

/* Clears the sums and d_sink, and finds dout_peak. */
fv_status fv_start_gradient_sums(const fv_attention_backward_args *a, const fv_gradient_sums *sums,
                                 const fv_call *call);

/* Takes the boost out and writes dkv. If `interleaved`, column 8 * i + r of every 32 was summed at 4 * r + i.
 */
fv_status fv_finish_gradient_sums(const fv_attention_backward_args *a, const fv_gradient_sums *sums,
                                  bool interleaved, const fv_call *call);

/* Brings the largest dout to between 4 and 8, as far as a boosted p of 1 still fits. */
FV_DEVICE float fv_boost(int dtype, const fv_gradient_sums *sums) {
    if (dtype != FV_FLOAT16) return 1.0f;
    int exponent = (int)(*sums->dout_peak >> 10) - 15;
    return (float)(1 << min(max(2 - exponent, 0), 15));
}
