/* Tensors on the CPU or a GPU. A failure ends the program. */
#pragma once

#include <foveal/foveal.h>

_Noreturn void fail(const char *message);

/* Zeroed. */
void *allocate(int32_t device, size_t bytes);
void release(int32_t device, void *data);

/* Contiguous and zeroed. It lasts until the program ends. */
fv_tensor new_tensor(int32_t device, fv_dtype dtype, int32_t ndim, const int64_t *shape);

/* Fills a bfloat16 tensor with numbers of mean 0 and variance 1. */
fv_tensor randomised(fv_tensor t);

/* Rows of a tensor, in host memory that the caller frees. */
double *read_rows(const fv_tensor *t, int64_t first, int64_t count);

void copy_row(const fv_tensor *to, const fv_tensor *from, int64_t row);

/* Waits for the device, and gives the time in seconds. */
double synchronised_time(int32_t device);
