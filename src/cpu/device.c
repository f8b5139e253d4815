/* What dispatch asks of the CPU. */
#include "core/device.h"

#include <omp.h>
#include <string.h>

#include "cpu/parallel.h"
#include "cpu/tile.h"

void fv_cpu_query(fv_device *device) {
    const fv_kernels *kernels = fv_cpu_kernels();
    device->backends = FV_BACKEND_CPU;
    device->processors = omp_get_max_threads();
    device->name = kernels ? kernels->name : "CPU";
}

typedef struct {
    const fv_tensor *from;
    char *to;
} copy_job;

static inline void copy_strided(char *to, const char *from, int64_t count, int64_t stride, int64_t bytes) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from + i * stride * bytes, (size_t)bytes);
}

static void copy_row(const void *context, int worker, int64_t row) {
    (void)worker;
    const copy_job *job = context;
    const fv_tensor *t = job->from;
    int64_t width = t->shape[t->ndim - 1], stride = t->stride[t->ndim - 1], bytes = fv_dtype_bytes(t->dtype);
    const char *from = fv_element(t, fv_element_offset(t, row * width));
    char *to = job->to + row * width * bytes;
    /* Constant sizes make each memcpy one move. Rows hold numbers of at most 4 bytes. */
    if (bytes == 1)
        copy_strided(to, from, width, stride, 1);
    else if (bytes == 2)
        copy_strided(to, from, width, stride, 2);
    else
        copy_strided(to, from, width, stride, 4);
}

void fv_cpu_copy(const fv_tensor *from, void *contiguous) {
    fv_device device;
    fv_cpu_query(&device);
    int64_t count = fv_element_count(from);
    fv_run_tasks(copy_row, &(copy_job){from, contiguous}, count / from->shape[from->ndim - 1],
                 fv_worker_count(&device, (double)count));
}
