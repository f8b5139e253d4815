/* What dispatch asks of the CPU. */
#include "core/device.h"

#include <omp.h>
#include <string.h>

#include "core/tensor.h"

void fv_cpu_query(fv_device *device) {
    device->backends = FV_BACKEND_CPU;
    device->processors = omp_get_max_threads();
    device->name = "CPU";
}

void fv_cpu_copy(const fv_tensor *from, void *contiguous) {
    int64_t count = fv_element_count(from), bytes = fv_dtype_bytes(from->dtype);
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++)
        memcpy((char *)contiguous + i * bytes, (const char *)from->data + fv_element_offset(from, i) * bytes,
               (size_t)bytes);
}
