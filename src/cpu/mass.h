/* The attention's weights at each slot, added up over the heads, from a known lse. */
#pragma once

#include "cpu/attention.h"
#include "foveal/loss.h"

size_t fv_cpu_mass_workspace(const void *attention_mass_args, const fv_device *device);
fv_status fv_cpu_mass(const void *attention_mass_args, const fv_call *call);

/* One row's, with the same bits, from its q . kv: a row for each live slot and a lane for each head. */
void fv_cpu_mass_of_dots(const fv_attention_job *job, const fv_attention_mass_args *args, int64_t row,
                         fv_block dots);
