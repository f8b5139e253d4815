/* NVFP4 with a global scale for each row, as a layer quantises its tokens. A block keeps a row in registers
 * while it finds that scale, and so reads it once where gpu.cu reads it twice. */
#include "ops/quantize/gpu_codes.cuh"
#include "ops/quantize/gpu_lines.cuh"

enum { RUNS_IN_THREAD = 4, MOST_THREADS = 256 };

struct row_params {
    fv_tensor x;
    uint2 *codes; /* of a run each */
    uint8_t *scales;
    float *global_scales;
    uint32_t padded_rows;
};

struct alignas(16) run_bits {
    uint32_t pairs[RUN / 2];
};

FV_DEVICE uint32_t block_max(uint32_t own) {
    uint32_t *of_warps = (uint32_t *)fv_shared_memory();
    own = __reduce_max_sync(~0u, own);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    return __reduce_max_sync(~0u, threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0);
}

/* The scales' padding is made as that of zeros. */
template <int TYPE>
FV_KERNEL(MOST_THREADS, 4)
encode_row(FV_PARAMS(row_params) p) {
    const fv_tensor &x = p.x;
    const int64_t batch = blockIdx.x / p.padded_rows, row = blockIdx.x % p.padded_rows;
    const int columns = (int)x.shape[2] / RUN, runs = row < x.shape[1] ? columns : 0;
    const run_bits *from =
        (const run_bits *)((const uint16_t *)x.data + batch * x.stride[0] + row * x.stride[1]);
    run_bits own[RUNS_IN_THREAD] = {};
    uint32_t largest[RUNS_IN_THREAD], of_row = 0;
#pragma unroll
    for (int i = 0, run = (int)threadIdx.x; i < RUNS_IN_THREAD; i++, run += (int)blockDim.x)
        if (run < runs) own[i] = from[run];
#pragma unroll
    for (int i = 0; i < RUNS_IN_THREAD; i++)
        of_row = max(of_row, largest[i] = largest_of<TYPE>(own[i].pairs));
    const fv_encoding encoding =
        fv_encoding_of(FV_FLOAT4_E2M1X2, fv_nvfp4_encode_scale(fv_float_of(block_max(of_row))));
    if (threadIdx.x == 0 && runs) p.global_scales[batch * x.shape[1] + row] = encoding.global_scale;

    uint2 *codes = p.codes + (batch * x.shape[1] + row) * columns;
    uint8_t *scales = p.scales + fv_blocked_offset(blockIdx.x, 0, columns);
#pragma unroll
    for (int i = 0, run = (int)threadIdx.x; i < RUNS_IN_THREAD; i++, run += (int)blockDim.x) {
        if (run >= fv_padded_scale_columns(columns)) break;
        const fv_block_scale s = scale_nvfp4_block(encoding, fv_float_of(largest[i]));
        scales[fv_blocked_offset(0, run, 0)] = (uint8_t)s.code;
        float values[RUN];
        widen<TYPE>(values, own[i].pairs);
        uint32_t words[2];
        encode_words<FV_FLOAT4_E2M1X2>(words, values, fv_float_of(largest[i]), s.multiplier);
        if (run < runs) codes[run] = make_uint2(words[0], words[1]);
    }
}

static int64_t block_count(const fv_tensor &x) { return x.shape[0] * fv_padded_scale_rows(x.shape[1]); }

static const char *refusal(const void *arguments, const fv_device *) {
    const fv_quantize_args &a = *(const fv_quantize_args *)arguments;
    const fv_tensor &x = a.in.x, &global = a.out.global_scale;
    if (a.out.scales.dtype != FV_FLOAT8_E4M3 || a.out.plain_scales || !fv_present(&global) ||
        fv_element_count(&global) != x.shape[0] * x.shape[1] || fv_present(&a.encode_scale) ||
        fv_present(&a.in.ends) || a.in.hadamard)
        return "finds only NVFP4's scale for each row";
    const int64_t length = x.shape[2];
    if (x.dtype == FV_FLOAT32 || x.stride[2] != 1 ||
        ((uintptr_t)x.data | (uintptr_t)a.out.data.data | (uintptr_t)(2 * (x.stride[0] | x.stride[1]))) % 16)
        return "needs aligned rows of a 16-bit type";
    if (length % RUN || length != 2 * a.out.data.shape[2] || length < 32 * RUN ||
        length > MOST_THREADS * RUNS_IN_THREAD * RUN || block_count(x) > INT32_MAX)
        return "needs rows of 512 to 16384 values, in whole blocks";
    return NULL;
}

static fv_status run(const void *arguments, const fv_call *call) {
    const fv_quantize_args &a = *(const fv_quantize_args *)arguments;
    const fv_tensor &x = a.in.x;
    const row_params p = {x, (uint2 *)a.out.data.data, (uint8_t *)a.out.scales.data,
                          (float *)a.out.global_scale.data, (uint32_t)fv_padded_scale_rows(x.shape[1])};
    const int warps = (int)fv_ceil_div(x.shape[2], 32 * RUNS_IN_THREAD * RUN);
    return fv_launch(x.dtype == FV_BFLOAT16 ? encode_row<FV_BFLOAT16> : encode_row<FV_FLOAT16>,
                     block_count(x), 32 * warps, warps * sizeof(uint32_t), call, p);
}

FV_IMPL fv_quantize_by_row_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, refusal, NULL, run};
