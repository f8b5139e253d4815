/* The emulation of src/gpu/ptx/append.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE void fv_store_if(uint32_t chosen, void *to, uint32_t offset, uint32_t bits) {
    if (chosen) *(uint32_t *)((char *)to + offset) = bits;
}

FV_DEVICE void fv_append_if(uint32_t chosen, void *to, uint32_t &offset, uint32_t bits) {
    fv_store_if(chosen, to, offset, bits);
    if (chosen) offset += 4;
}
