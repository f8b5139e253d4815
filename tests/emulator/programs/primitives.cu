/* Runs each primitive on fixed inputs, and prints a digest of what it gave. Built by nvcc or for the
 * emulator, it must print the lines of the record that its argument names, which came from a card. Operands
 * of products are small integers, so no sum is rounded. */
#include <cuda_fp8.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/ptx/append.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/ptx/copy.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/ptx/matrix.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/ptx/relu.cuh"
#include "gpu/ptx/sync.cuh"
#include "gpu/ptx/tensor_map.cuh"
#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/number.cuh"

enum { THREADS = 128, WORDS = 16384, BYTES = 4 * WORDS, THREAD_WORDS = WORDS / THREADS };

enum { MAP_ROWS = 100, TILE_ROWS = 64 };

struct params {
    fv_tensor_map map, in_stack, out_stack, heads;
    const uint32_t *in;
    uint32_t *out;
    uint64_t layout; /* a descriptor without its address */
};

FV_DEVICE uint32_t *shared_words() { return (uint32_t *)fv_shared_memory(); }

/* Copies the input to shared memory, and gives its address there. */
FV_DEVICE uint32_t stage(const params &p) {
    for (int i = (int)threadIdx.x; i < WORDS; i += THREADS) shared_words()[i] = p.in[i];
    fv_fence_async_shared();
    __syncthreads();
    return fv_shared_address(shared_words());
}

FV_DEVICE void dump_shared(const params &p) {
    __syncthreads();
    for (int i = (int)threadIdx.x; i < WORDS; i += THREADS) p.out[i] = shared_words()[i];
}

FV_DEVICE uint32_t *own_output(const params &p) { return p.out + (size_t)threadIdx.x * THREAD_WORDS; }

FV_KERNEL(THREADS, 1) warp_exchanges(FV_PARAMS(params) p) {
    uint32_t x = p.in[threadIdx.x], *out = own_output(p), all = 0xffffffff;
    for (int width = 4; width <= 32; width *= 2) {
        *out++ = __shfl_sync(all, x, (int)(x >> 8 & 63), width);
        *out++ = __shfl_xor_sync(all, x, 5, width);
        *out++ = __shfl_up_sync(all, x, 3, width);
        *out++ = __shfl_down_sync(all, x, 3, width);
    }
    uint32_t odd = __ballot_sync(all, (int)(x & 1)), same = x & 1 ? odd : ~odd;
    *out++ = __match_any_sync(same, x & 6);
    *out++ = __any_sync(same, x % 16 == 0) + 2 * __all_sync(same, x % 16 != 1);
    *out++ = __reduce_add_sync(same, x);
    *out++ = __reduce_min_sync(all, (int)x) ^ __reduce_min_sync(same, x);
    *out++ = __reduce_max_sync(all, (int)x) ^ __reduce_max_sync(same, x);
    *out++ = __reduce_and_sync(same, x) + __reduce_or_sync(same, x & x >> 9) + __reduce_xor_sync(same, x);
    *out++ = __syncthreads_count((int)(x & 1));
    *out++ = __syncthreads_or(x % 64 == 0) + 2 * __syncthreads_and(x != 0);
    *out++ = fv_add_lane_below(x, 5);
}

FV_KERNEL(THREADS, 1) arithmetic(FV_PARAMS(params) p) {
    uint32_t x = p.in[threadIdx.x], y = p.in[threadIdx.x + THREADS], *out = own_output(p);
    *out++ = __popc(x) + 64 * __clz((int)(x >> y % 32)) + 4096 * __ffs((int)(x << y % 32));
    *out++ = __brev(x);
    *out++ = __umulhi(x, y);
    *out++ = __byte_perm(x, y, y & 0x7777);
    *out++ = __funnelshift_l(x, y, y);
    *out++ = __funnelshift_r(x, y, y);
    *out++ = __float_as_uint(fv_exp2((float)(2 * (int)threadIdx.x - 135)));
    *out++ = fv_pack<FV_BFLOAT16>((float)(int)x, 1.0f / (float)y);
    *out++ = fv_pack<FV_FLOAT16>((float)((int)x >> 14), 4096.0f / (float)y);
    *out++ = __float_as_uint(fv_relu((float)(int)x));
    *out++ = isnan(fv_relu(__uint_as_float(x | 0x7fc00000)));
    *out++ = fv_set_if_reaches(x, y, y % 8 ? (float)(x % 3) : NAN, 1.0f);
    *out++ = __float_as_uint(__saturatef((float)(int)x * 0x1p-30f));
}

template <bool TRANSPOSE>
FV_KERNEL(THREADS, 1)
move_matrices(FV_PARAMS(params) p) {
    uint32_t base = stage(p), r[4];
    fv_load_matrices<TRANSPOSE>(r, base + p.in[threadIdx.x] % 1024 * 16);
    __syncthreads();
    memcpy(shared_words() + (size_t)4 * threadIdx.x, r, sizeof r);
    memcpy(r, p.in + (size_t)4 * threadIdx.x, sizeof r);
    fv_store_matrices<TRANSPOSE>(base + 4096 + threadIdx.x * 37 % THREADS * 16, r);
    dump_shared(p);
}

/* The second group of copies lands through an mbarrier, and plain stores are announced in its next phase. */
FV_KERNEL(THREADS, 1) loads(FV_PARAMS(params) p) {
    uint32_t base = stage(p), barrier = base + BYTES, x = p.in[threadIdx.x];
    if (threadIdx.x == 0) fv_mbarrier_init(barrier, THREADS);
    fv_fence_async_shared();
    __syncthreads();
    fv_mbarrier_wait(barrier, 1);
    fv_copy_async(base + 16 * threadIdx.x, p.in + x % 1024 * 4, x >> 31);
    fv_copy_commit();
    fv_copy_wait<0>();
    __syncthreads();
    fv_copy_async_once(base + 4096 + 16 * threadIdx.x, p.in + x % 512 * 4, true);
    fv_copy_arrive(barrier);
    fv_mbarrier_wait(barrier, 0);
    fv_prefetch(p.in);
    fv_bulk_prefetch(p.in, 1040);
    if (threadIdx.x < 65)
        memcpy(shared_words() + 2052 + (size_t)4 * threadIdx.x, p.in + 12 + (size_t)4 * threadIdx.x, 16);
    fv_mbarrier_arrive(barrier);
    fv_mbarrier_wait(barrier, 1);
    dump_shared(p);
}

/* The tile ends past the matrix's last row. */
FV_KERNEL(THREADS, 1) tile_load(FV_PARAMS(params) p) {
    uint32_t base = stage(p), barrier = base + BYTES;
    if (threadIdx.x == 0) {
        fv_mbarrier_init(barrier, 1);
        fv_fence_async_shared();
        fv_mbarrier_arrive_expect(barrier, 128 * TILE_ROWS);
        fv_tile_load(base + 1024, &p.map, MAP_ROWS - 43, 128, barrier);
    }
    __syncthreads();
    fv_mbarrier_wait(barrier, 0);
    dump_shared(p);
}

/* Block 0 sends block 1 a word, and both a tile that overhangs its matrix. Block 1 sends 16 bytes back, and
 * stores the tile overhanging too.
 */
FV_KERNEL(THREADS, 1) cluster(FV_PARAMS(params) p) {
    fv_await_previous_kernel();
    uint32_t base = stage(p), barrier = base + BYTES, x = p.in[threadIdx.x];
    if (threadIdx.x == 0) fv_mbarrier_init(barrier, 2);
    fv_fence_async_shared();
    fv_cluster_sync();
    fv_cluster_meet();
    if (threadIdx.x == 0) {
        fv_prefetch_map(&p.in_stack);
        fv_mbarrier_arrive_expect(barrier, 2 * 128 * TILE_ROWS + (blockIdx.x ? 4 : 16));
        fv_cluster_arrive(1 - (int)blockIdx.x, barrier);
        fv_stack_load(base + 9216, &p.in_stack, {(int)blockIdx.x, 3, 16}, barrier,
                      fv_cache_policy(blockIdx.x));
        if (blockIdx.x == 0)
            fv_stack_multicast(2, base + 1024, &p.in_stack, {1, 9, 128}, barrier, fv_cache_policy(true));
        if (blockIdx.x == 0) fv_cluster_send(1, base + 20, x, barrier);
        if (blockIdx.x == 1) fv_cluster_send_chunk(0, base + 32, make_uint4(x, ~x, 3 * x, 5), barrier);
    }
    fv_mbarrier_wait(barrier, 0);
    fv_cluster_sync();
    if (blockIdx.x == 0) {
        if (threadIdx.x < 16) p.out[WORDS - 1 - threadIdx.x] = shared_words()[threadIdx.x];
        return;
    }
    for (int i = (int)threadIdx.x; i < WORDS * 3 / 8; i += THREADS) p.out[i] = shared_words()[i];
    for (uint32_t small = x & 0xb7ffb7ff; small >> 16; small >>= 9) {
        fv_add_pairs<FV_BFLOAT16>(p.out + WORDS * 3 / 8 + 4 * (size_t)threadIdx.x, small, small ^ 0x1000);
        fv_add_pairs<FV_FLOAT16>(p.out + WORDS * 3 / 8 + 4 * (size_t)threadIdx.x + 2, small, small ^ 0x1000);
    }
    if (threadIdx.x > 0) return;
    fv_stack_store(&p.out_stack, {1, 20, 96}, base + 1024, fv_cache_policy(true));
    fv_bulk_commit();
    fv_bulk_wait_read<0>();
}

/* The tile ends past the tensor's last token, head and column. */
FV_KERNEL(THREADS, 1) heads_load(FV_PARAMS(params) p) {
    uint32_t base = stage(p), barrier = base + BYTES, x = p.in[threadIdx.x];
    if (threadIdx.x == 0) {
        fv_mbarrier_init(barrier, 1 + THREADS);
        fv_fence_async_shared();
        fv_mbarrier_arrive_expect(barrier, 128 * TILE_ROWS);
        fv_stack_load(base + 1024, &p.heads, {3, 0, 128}, barrier);
    }
    __syncthreads();
    fv_copy_word_async(base + 4 * threadIdx.x, p.in + x % 1024, x >> 31);
    fv_copy_arrive(barrier);
    fv_mbarrier_wait(barrier, 0);
    dump_shared(p);
}

FV_KERNEL(THREADS, 1) stores(FV_PARAMS(params) p) {
    uint32_t base = stage(p), x = p.in[threadIdx.x];
    float *out = (float *)p.out, *values = (float *)shared_words() + (size_t)4 * threadIdx.x;
    for (int i = 0; i < 4; i++) values[i] = (float)(x >> 8 * i & 255);
    fv_fence_async_shared();
    fv_bulk_store(own_output(p) + 64, base + 4096 + 48 * threadIdx.x, 48);
    fv_add4(out + x % 4 * 4, values[0], values[1], values[2], values[3]);
    fv_bulk_commit();
    uint32_t at = 0;
    for (int i = 0; i < 4; i++)
        fv_append_pair(x >> i & 1, &at, (float *)own_output(p) + 80, values[i], (int32_t *)own_output(p) + 84,
                       i);
    fv_add4(out + 16 + x % 3 * 4, values[0], values[1], values[2], values[3], x % 5 != 0);
    fv_bulk_wait_read<0>();
}

/* Each warp hands a sum to the next. */
FV_KERNEL(THREADS, 1) named_barriers(FV_PARAMS(params) p) {
    int warp = (int)threadIdx.x / 32;
    stage(p);
    if (warp > 0) {
        fv_barrier_sync(warp, 64);
        shared_words()[threadIdx.x] += shared_words()[threadIdx.x - 32];
    }
    if (warp < 3) fv_barrier_arrive(warp + 1, 64);

    dump_shared(p);
}

template <int TYPE>
FV_KERNEL(THREADS, 1)
warp_product(FV_PARAMS(params) p) {
    uint32_t a[4];
    memcpy(a, p.in + (size_t)4 * threadIdx.x, sizeof a);
    float d[4] = {1.0f, 2.0f, (float)threadIdx.x, 4.0f};
    fv_mma<TYPE>(d, a, p.in[1024 + threadIdx.x], p.in[2048 + threadIdx.x]);
    memcpy(own_output(p), d, sizeof d);
}

template <int TYPE, int N, bool TRANSPOSE_A, bool TRANSPOSE_B>
FV_KERNEL(THREADS, 1)
warpgroup_product(FV_PARAMS(params) p) {
    uint64_t a = p.layout | stage(p) >> 4, b = a + (8192 >> 4);
    uint32_t registers[4];
    memcpy(registers, p.in + (size_t)4 * threadIdx.x, sizeof registers);
    float d[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; i++) d[i] = (float)i;
    fv_wgmma_pin(d);
    fv_wgmma_fence();
    fv_wgmma<TYPE, N, TRANSPOSE_A, TRANSPOSE_B>(d, a, b, false);
    /* Kernels step along k by moving the address within a swizzled row. */
    uint64_t step = p.layout >> 62 == 3 ? 0 : 32 >> 4;
    fv_wgmma<TYPE, N, TRANSPOSE_A, TRANSPOSE_B>(d, a + (TRANSPOSE_A ? 0 : step), b + (TRANSPOSE_B ? 0 : step),
                                                true);
    fv_wgmma_from_registers<TYPE, N, TRANSPOSE_B>(d, registers, b + (2048 >> 4), true);
    fv_wgmma_commit();
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
    /* Adding 0 turns -0 into 0. */
#pragma unroll
    for (int i = 0; i < N / 2; i++) own_output(p)[i] = __float_as_uint(d[i] + 0.0f);
}

static FILE *record;
static int differences;

static void require(fv_status status) {
    if (status == FV_OK) return;
    (void)fprintf(stderr, "%s\n", fv_last_error());
    exit(1);
}

/* Random bits, or small integers of a number type. */
static void fill(uint32_t *words, int type) {
    uint64_t state = 1;
    for (int i = 0; i < BYTES; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        float small = (float)((int)(state >> 61) - 4);
        if (type == FV_BFLOAT16) ((__nv_bfloat16 *)words)[i / 2] = __nv_bfloat16(small);
        if (type == FV_FLOAT16) ((__half *)words)[i / 2] = __half(small);
        if (type == FV_FLOAT8_E4M3) ((__nv_fp8_e4m3 *)words)[i] = __nv_fp8_e4m3(small);
        if (type == FV_INT32) words[i / 4] = (uint32_t)(state >> 32);
    }
}

static void run(const char *name, void (*kernel)(params), int type = FV_INT32, uint64_t layout = 0) {
    fv_call call = {};
    require(fv_gpu_query(0, &call.device));
    uint32_t *words = nullptr;
    require(fv_cuda_status(cudaMallocManaged(&words, (size_t)2 * BYTES)));
    fill(words, type);
    memset(words + WORDS, 0, BYTES);
    params p = {{}, {}, {}, {}, words, words + WORDS, layout};
    require(fv_map_stack(&p.heads, {words, 9, 5, 160, 192, 2048}, 8, TILE_ROWS / 8));
    require(fv_map_rows(&p.map, words, MAP_ROWS, 256, 272, TILE_ROWS));
    require(fv_map_stack(&p.in_stack, {words, 2, 50, 208, 16384, 272}, TILE_ROWS));
    require(fv_map_stack(&p.out_stack, {p.out + WORDS / 2, 2, 50, 208, 16384, 272}, TILE_ROWS));
    require(kernel == cluster ? fv_launch_clusters(kernel, 1, 2, THREADS, BYTES + 8, &call, p)
                              : fv_launch(kernel, 1, THREADS, BYTES + 8, &call, p));
    require(fv_cuda_status(cudaDeviceSynchronize()));
    uint64_t digest = 0;
    for (int i = 0; i < WORDS; i++) digest = (digest ^ digest >> 29 ^ words[WORDS + i]) * 0x100000001b3;
    char line[128], recorded[128];
    (void)snprintf(line, sizeof line, "%016llx %s\n", (unsigned long long)digest, name);
    printf("%s", line);
    if (!fgets(recorded, sizeof recorded, record) || strcmp(line, recorded) != 0) {
        (void)fprintf(stderr, "differs from the record: %s\n", name);
        differences++;
    }
    require(fv_cuda_status(cudaFree(words)));
}

template <int TYPE, int N, bool TRANSPOSE_A, bool TRANSPOSE_B>
static void run_wgmma(const char *type) {
    const int swizzles[] = {0, 128, 64, 32};
    for (uint64_t mode = 0; mode < 4; mode++) {
        char name[80];
        (void)snprintf(name, sizeof name, "wgmma %s, n %d, transposes %d %d, swizzle %d", type, N,
                       TRANSPOSE_A, TRANSPOSE_B, swizzles[mode]);
        uint64_t leading = 2048, stride = 1024;
        run(name, warpgroup_product<TYPE, N, TRANSPOSE_A, TRANSPOSE_B>, TYPE,
            mode << 62 | stride >> 4 << 32 | leading >> 4 << 16);
    }
}

int main(int argc, char **argv) {
    fv_device device;
    if (fv_gpu_query(0, &device) != FV_OK || !(device.backends & FV_BACKEND_SM90)) {
        puts("skipped: needs a Hopper GPU");
        return 77;
    }
    record = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (!record) {
        (void)fputs("usage: primitives RECORD\n", stderr);
        return 2;
    }
    run("shuffles, votes and reductions", warp_exchanges);
    run("arithmetic", arithmetic);
    run("ldmatrix and stmatrix", move_matrices<false>);
    run("ldmatrix and stmatrix, transposed", move_matrices<true>);
    run("asynchronous loads and mbarriers", loads);
    run("tensor map", tile_load);
    run("tensor map of heads, and copies of words", heads_load);
    run("bulk stores and adds", stores);
    run("named barriers", named_barriers);
    run("mma.sync bf16", warp_product<FV_BFLOAT16>, FV_BFLOAT16);
    run("mma.sync fp16", warp_product<FV_FLOAT16>, FV_FLOAT16);
    run_wgmma<FV_BFLOAT16, 64, false, false>("bf16");
    run_wgmma<FV_BFLOAT16, 256, false, true>("bf16");
    run_wgmma<FV_FLOAT16, 32, true, false>("fp16");
    run_wgmma<FV_FLOAT16, 128, true, true>("fp16");
    run_wgmma<FV_FLOAT8_E4M3, 128, false, false>("e4m3");
    run("clusters, stacks and 16-bit adds", cluster);
    return differences != 0;
}
