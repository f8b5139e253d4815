/* The GPU functions of a build without CUDA. */
#include "core/device.h"
#include "core/error.h"

static fv_status refuse(int32_t index) {
    return fv_fail(FV_UNSUPPORTED,
                   "cannot use cuda:%d: foveal was built without CUDA; rebuild it with nvcc on PATH", index);
}

int32_t fv_gpu_count(void) { return 0; }

fv_status fv_gpu_query(int32_t index, fv_device *device) {
    (void)device;
    return refuse(index);
}

fv_status fv_gpu_copy(const fv_tensor *from, void *contiguous, const fv_call *call) {
    (void)contiguous, (void)call;
    return refuse(from->device);
}

fv_status fv_gpu_switch(int32_t index, int32_t *previous) {
    *previous = index;
    return refuse(index);
}
