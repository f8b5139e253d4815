/* The CUDA runtime of a machine with three emulated GPUs, whose memory is the host's. Calls are synchronous.
 */
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "state.h"

namespace emu {

std::string format(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return text;
}

std::string describe(Site site) {
    const char *in_tree = strstr(site.file, "/src/");
    return format("%s:%d", in_tree ? in_tree + 1 : site.file, site.line);
}

int setting(const char *name, int absent) {
    const char *text = getenv(name);
    return text && text[0] ? std::stoi(text) : absent;
}

} // namespace emu

static const struct {
    int capability;
    size_t shared_kib;
} chips[] = {{90, 227}, {80, 163}, {89, 99}};

static thread_local int current_device;

cudaError_t cudaGetDeviceCount(int *count) { return *count = std::size(chips), cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
const char *cudaGetErrorName(cudaError_t) { return "cudaError"; }
const char *cudaGetErrorString(cudaError_t) { return "the emulated runtime refused a call"; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    auto [capability, shared_kib] = chips[device];
    *properties = {};
    (void)snprintf(properties->name, sizeof properties->name, "emulated sm_%d", capability);
    properties->major = capability / 10, properties->minor = capability % 10;
    properties->multiProcessorCount = emu::setting("FOVEAL_EMULATOR_PROCESSORS", 2);
    properties->sharedMemPerBlockOptin = shared_kib << 10;
    properties->l2CacheSize = emu::setting("FOVEAL_EMULATOR_CACHE_BYTES", 256 << 10);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *data, int value, size_t bytes, cudaStream_t) {
    memset(data, value, bytes);
    return cudaSuccess;
}

cudaError_t cudaMallocManaged(void **data, size_t bytes, unsigned) {
    return posix_memalign(data, 256, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}
cudaError_t cudaFree(void *data) { return free(data), cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
