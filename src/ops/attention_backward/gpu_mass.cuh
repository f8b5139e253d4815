/* A kernel that does not make the mass on its way computes it afterwards, from lse. */
#pragma once

#include "gpu/head_sums.h"

static inline fv_status fv_mass_from_lse(const fv_attention_backward_args *a, const fv_call *call) {
    fv_attention_mass_args mass = {sizeof mass, a->in, a->lse, a->mass};
    return fv_present(&a->mass) ? fv_gpu_mass(&mass, call) : FV_OK;
}
