#include <inttypes.h>

#include "core/dispatch.h"

FV_DECLARE_IMPL(fv_key_ranges_gpu);
FV_DECLARE_IMPL(fv_key_ranges_cpu);

static void check_key_ranges(fv_check *check, void *args) {
    fv_key_ranges_args *a = args;
    fv_check_tensor(check, "starts", &a->starts, "T", FV_TYPE(FV_INT32), FV_OUTPUT);
    fv_check_tensor(check, "ends", &a->ends, "T", FV_TYPE(FV_INT32), FV_OUTPUT);
}

static const fv_op key_ranges = {
    "key_ranges", sizeof(fv_key_ranges_args), check_key_ranges, {&fv_key_ranges_gpu, &fv_key_ranges_cpu}};

fv_status fv_key_ranges_plan(const fv_key_ranges_args *args, fv_plan *plan) {
    return fv_plan_op(&key_ranges, args, plan);
}

fv_status fv_key_ranges(const fv_key_ranges_args *args, void *work, size_t bytes, void *stream) {
    return fv_run_op(&key_ranges, args, work, bytes, stream);
}
