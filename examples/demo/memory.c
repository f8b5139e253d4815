#include "memory.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void fail(const char *message) {
    (void)fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) fail(cudaGetErrorString(error));
}
#define ON_GPU(call) check_cuda(call)
#else
#define ON_GPU(call) fail("this program was built without CUDA")
#endif

void *allocate(int32_t device, size_t bytes) {
    void *data = NULL;
    if (device == FV_CPU) {
        data = calloc(bytes ? bytes : 1, 1);
        if (!data) fail("out of memory");
    } else {
        ON_GPU(cudaMalloc(&data, bytes));
        ON_GPU(cudaMemset(data, 0, bytes));
    }
    return data;
}

void release(int32_t device, void *data) {
    if (device == FV_CPU)
        free(data);
    else
        ON_GPU(cudaFree(data));
}

static void copy(int32_t device, void *to, const void *from, size_t bytes) {
    if (device == FV_CPU)
        memcpy(to, from, bytes);
    else
        ON_GPU(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

double synchronised_time(int32_t device) {
    if (device != FV_CPU) ON_GPU(cudaDeviceSynchronize());
    return omp_get_wtime();
}

static size_t bytes_of_rows(const fv_tensor *t, int64_t rows) {
    return (size_t)(rows * t->stride[0]) * (t->dtype == FV_BFLOAT16 ? 2 : 4);
}

static void *row_of(const fv_tensor *t, int64_t row) { return (char *)t->data + bytes_of_rows(t, row); }

fv_tensor new_tensor(int32_t device, fv_dtype dtype, int32_t ndim, const int64_t *shape) {
    fv_tensor t = fv_contiguous(NULL, dtype, device, ndim, shape);
    t.data = allocate(device, bytes_of_rows(&t, shape[0]));
    return t;
}

typedef union {
    float value;
    uint32_t bits;
} number;

/* The sum of four uniform numbers, which is close to normal, from the SplitMix64 hash of a counter. */
static uint16_t random_bfloat16(uint64_t counter) {
    uint64_t x = counter * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    x ^= x >> 31;
    int sum = (int)((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48)) - 2 * 0xffff;
    number n = {(float)sum * (1.7320508f / 0x10000)};
    return (uint16_t)((n.bits + 0x8000) >> 16);
}

fv_tensor randomised(fv_tensor t) {
    static uint64_t counter = 1;
    int64_t count = t.shape[0] * t.stride[0];
    uint16_t *values = allocate(FV_CPU, bytes_of_rows(&t, t.shape[0]));
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++) values[i] = random_bfloat16(counter + (uint64_t)i);
    counter += (uint64_t)count;
    copy(t.device, t.data, values, bytes_of_rows(&t, t.shape[0]));
    free(values);
    return t;
}

double *read_rows(const fv_tensor *t, int64_t first, int64_t count) {
    void *raw = allocate(FV_CPU, bytes_of_rows(t, count));
    copy(t->device, raw, row_of(t, first), bytes_of_rows(t, count));
    double *values = allocate(FV_CPU, (size_t)(count * t->stride[0]) * sizeof *values);
    for (int64_t i = 0; i < count * t->stride[0]; i++) {
        if (t->dtype == FV_BFLOAT16)
            values[i] = (number){.bits = (uint32_t)((uint16_t *)raw)[i] << 16}.value;
        else
            values[i] = t->dtype == FV_INT32 ? (double)((int32_t *)raw)[i] : ((float *)raw)[i];
    }
    free(raw);
    return values;
}

void copy_row(const fv_tensor *to, const fv_tensor *from, int64_t row) {
    copy(to->device, row_of(to, row), row_of(from, row), bytes_of_rows(to, 1));
}
