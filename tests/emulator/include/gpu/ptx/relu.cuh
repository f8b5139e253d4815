/* The emulation of src/gpu/ptx/relu.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE float fv_relu(float x) { return x <= 0.0f ? 0.0f : x; }
