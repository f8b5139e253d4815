/* The emulation of src/gpu/ptx/math.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE float fv_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
