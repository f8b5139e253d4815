#include "core/dispatch.h"
#include "core/inputs.h"

FV_DECLARE_IMPL(fv_attention_forward_sm90);
FV_DECLARE_IMPL(fv_attention_forward_sm80);
FV_DECLARE_IMPL(fv_attention_forward_cpu);

static void check_attention_forward(fv_check *check, void *args) {
    fv_attention_forward_args *a = args;
    fv_check_attention_inputs(check, &a->in);
    fv_check_attention_results(check, &a->in, &a->out, &a->lse, FV_OUTPUT);
}

static const fv_op attention_forward = {
    "attention_forward",
    sizeof(fv_attention_forward_args),
    check_attention_forward,
    {&fv_attention_forward_sm90, &fv_attention_forward_sm80, &fv_attention_forward_cpu}};

fv_status fv_attention_forward_plan(const fv_attention_forward_args *args, fv_plan *plan) {
    return fv_plan_op(&attention_forward, args, plan);
}

fv_status fv_attention_forward(const fv_attention_forward_args *args, void *work, size_t bytes,
                               void *stream) {
    return fv_run_op(&attention_forward, args, work, bytes, stream);
}
