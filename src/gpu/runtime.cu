#include "gpu/runtime.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/ptx/launch.cuh"

fv_status fv_cuda_status(cudaError_t error) {
    if (error == cudaSuccess) return FV_OK;
    return fv_fail(FV_DEVICE_ERROR, "CUDA: %s (%s)", cudaGetErrorString(error), cudaGetErrorName(error));
}

int32_t fv_gpu_count(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

static fv_status describe(int32_t index, fv_device *device, char (&name)[256]) {
    cudaDeviceProp properties;
    FV_TRY(fv_cuda_status(cudaGetDeviceProperties(&properties, index)));
    memcpy(name, properties.name, sizeof name);
    device->index = index;
    device->capability = 10 * properties.major + properties.minor;
    device->processors = properties.multiProcessorCount;
    device->shared_bytes = (int)properties.sharedMemPerBlockOptin;
    device->cache_bytes = properties.l2CacheSize;
    device->backends = (device->capability >= 80 ? FV_BACKEND_SM80 : 0) |
                       (FOVEAL_SM90 && device->capability == 90 ? FV_BACKEND_SM90 : 0);
    device->name = name;
    return FV_OK;
}

/* FOVEAL_SHARED_KB makes a GPU act as one with less shared memory. Hopper's kernels need all of theirs. */
static fv_status limit_shared_memory(fv_device *device) {
    const char *text = getenv("FOVEAL_SHARED_KB");
    if (!text || !text[0]) return FV_OK;
    char *end;
    long long limit = strtoll(text, &end, 10);
    if (*end || limit < FV_LEAST_SHARED_BYTES / 1024)
        return fv_fail(FV_INVALID, "FOVEAL_SHARED_KB must be a whole number, %d or more, got \"%s\"",
                       FV_LEAST_SHARED_BYTES / 1024, text);
    if (limit >= device->shared_bytes / 1024) return FV_OK;
    device->shared_bytes = (int)limit * 1024;
    device->backends &= ~(unsigned)FV_BACKEND_SM90;
    return FV_OK;
}

fv_status fv_gpu_query(int32_t index, fv_device *device) {
    enum { MAX_GPUS = 256 };
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static fv_device known[MAX_GPUS];
    static char names[MAX_GPUS][256];

    int count = 0;
    FV_TRY(fv_cuda_status(cudaGetDeviceCount(&count)));
    if (index < 0 || index >= count || index >= MAX_GPUS)
        return fv_fail(FV_INVALID, "the device must be FV_CPU or one of this machine's %d GPUs, got %d",
                       count, index);
    pthread_mutex_lock(&lock);
    fv_status status = known[index].name ? FV_OK : describe(index, &known[index], names[index]);
    *device = known[index];
    pthread_mutex_unlock(&lock);
    FV_TRY(status);
    return limit_shared_memory(device);
}

fv_status fv_gpu_switch(int32_t index, int32_t *previous) {
    FV_TRY(fv_cuda_status(cudaGetDevice(previous)));
    return *previous == index ? FV_OK : fv_cuda_status(cudaSetDevice(index));
}

fv_status fv_gpu_zero(void *data, size_t bytes, const fv_call *call) {
    return bytes ? fv_cuda_status(cudaMemsetAsync(data, 0, bytes, (cudaStream_t)call->stream)) : FV_OK;
}
