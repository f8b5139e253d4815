/* The CUDA runtime calls that operators make besides launches. */
#pragma once

#include <cuda_runtime_api.h>

#include "core/device.h"

fv_status fv_cuda_status(cudaError_t error);

fv_status fv_gpu_zero(void *data, size_t bytes, const fv_call *call);
