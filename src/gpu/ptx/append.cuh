/* Stores that only some lanes make, of 32 bits at a byte offset into global or shared memory. They do nothing
 * if `chosen` is 0. Written in C, each gets a branch and takes twice the instructions. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE void fv_store_if(uint32_t chosen, void *to, uint32_t offset, uint32_t bits) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.b32 [%1], %2;\n}" ::"r"(chosen),
                 "l"((char *)to + offset), "r"(bits)
                 : "memory");
}

/* The offset advances past the store. */
FV_DEVICE void fv_append_if(uint32_t chosen, void *to, uint32_t &offset, uint32_t bits) {
    fv_store_if(chosen, to, offset, bits);
    asm("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p add.u32 %0, %0, 4;\n}" : "+r"(offset) : "r"(chosen));
}
