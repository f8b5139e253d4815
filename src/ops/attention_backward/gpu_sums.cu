#include "ops/attention_backward/gpu_sums.cuh"

enum { THREADS = 256, VECTOR = 8, HALF_INFINITY = 0x7c00 };

fv_gradient_sums fv_take_gradient_sums(fv_arena *arena, const fv_attention_backward_args *a) {
    size_t before = arena->used;
    fv_gradient_sums sums;
    sums.dkv = (float *)fv_arena_take(arena, fv_element_count(&a->dkv) * (int64_t)sizeof(float));
    sums.dout_peak = (uint32_t *)fv_arena_take(arena, sizeof(uint32_t));
    sums.bytes = arena->used - before;
    return sums;
}

struct peak_params {
    fv_tensor dout;
    uint32_t *peak;
};

/* A warp reads a row. Magnitudes in float16 are ordered like their bits. */
FV_KERNEL(THREADS, 1) find_dout_peak(FV_PARAMS(peak_params) p) {
    int64_t heads = p.dout.shape[1], rows = p.dout.shape[0] * heads,
            warps = (int64_t)gridDim.x * (THREADS / 32);
    uint32_t peak = 0;
    for (int64_t row = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32; row < rows; row += warps) {
        const uint16_t *values =
            (const uint16_t *)p.dout.data + row / heads * p.dout.stride[0] + row % heads * p.dout.stride[1];
        for (int64_t column = threadIdx.x % 32 * VECTOR; column < p.dout.shape[2]; column += 32 * VECTOR) {
            uint4 loaded = *(const uint4 *)(values + column);
            const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                uint32_t magnitude = pairs[e / 2] >> e % 2 * 16 & 0x7fff;
                if (magnitude < HALF_INFINITY) peak = max(peak, magnitude);
            }
        }
    }
    peak = __reduce_max_sync(~0u, peak);
    if (threadIdx.x % 32 == 0) atomicMax(p.peak, peak);
}

fv_status fv_start_gradient_sums(const fv_attention_backward_args *a, const fv_gradient_sums *sums,
                                 const fv_call *call) {
    FV_TRY(fv_gpu_zero(sums->dkv, sums->bytes, call));
    if (fv_present(&a->d_sink))
        FV_TRY(fv_gpu_zero(a->d_sink.data, (size_t)a->d_sink.shape[0] * sizeof(float), call));
    if (a->dout.dtype != FV_FLOAT16) return FV_OK;
    int64_t blocks = fv_ceil_div(a->dout.shape[0] * a->dout.shape[1], THREADS / 32);
    return fv_launch(find_dout_peak, fv_min(blocks, 8 * (int64_t)call->device.processors), THREADS, 0, call,
                     peak_params{a->dout, sums->dout_peak});
}

struct finish_params {
    fv_gradient_sums sums;
    void *dkv;
    int64_t vectors;
    int32_t dtype, dout_dtype;
    bool interleaved;
};

template <int TYPE>
FV_DEVICE uint4 pack_vector(const float (&v)[VECTOR]) {
    return make_uint4(fv_pack<TYPE>(v[0], v[1]), fv_pack<TYPE>(v[2], v[3]), fv_pack<TYPE>(v[4], v[5]),
                      fv_pack<TYPE>(v[6], v[7]));
}

FV_KERNEL(THREADS, 1) finish_dkv(FV_PARAMS(finish_params) p) {
    int64_t vector = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (vector >= p.vectors) return;
    const float *sums = p.sums.dkv + (p.interleaved ? vector / 4 * 32 + vector % 4 : vector * VECTOR);
    float factor = 1.0f / fv_boost(p.dout_dtype, &p.sums), v[VECTOR];
#pragma unroll
    for (int e = 0; e < VECTOR; e++) v[e] = sums[p.interleaved ? 4 * e : e] * factor;
    if (p.dtype == FV_FLOAT32) {
        ((float4 *)p.dkv)[2 * vector] = make_float4(v[0], v[1], v[2], v[3]);
        ((float4 *)p.dkv)[2 * vector + 1] = make_float4(v[4], v[5], v[6], v[7]);
    } else {
        ((uint4 *)p.dkv)[vector] =
            p.dtype == FV_BFLOAT16 ? pack_vector<FV_BFLOAT16>(v) : pack_vector<FV_FLOAT16>(v);
    }
}

fv_status fv_finish_gradient_sums(const fv_attention_backward_args *a, const fv_gradient_sums *sums,
                                  bool interleaved, const fv_call *call) {
    finish_params p = {*sums,        a->dkv.data,   fv_element_count(&a->dkv) / VECTOR,
                       a->dkv.dtype, a->dout.dtype, interleaved};
    return fv_launch(finish_dkv, fv_ceil_div(p.vectors, THREADS), THREADS, 0, call, p);
}
