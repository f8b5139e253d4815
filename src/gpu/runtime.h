/* The CUDA runtime calls that operators make besides launches. */
#pragma once

#include <cuda_runtime_api.h>

#include "core/device.h"

/* What Ada and consumer Blackwell give a block. The sm80 back end never needs more. */
enum { FV_LEAST_SHARED_BYTES = 99 * 1024 };

fv_status fv_cuda_status(cudaError_t error);

fv_status fv_gpu_zero(void *data, size_t bytes, const fv_call *call);
