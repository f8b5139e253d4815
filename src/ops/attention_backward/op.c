#include "core/dispatch.h"
#include "core/inputs.h"

FV_DECLARE_IMPL(fv_attention_backward_sm90);
FV_DECLARE_IMPL(fv_attention_backward_sm80);
FV_DECLARE_IMPL(fv_attention_backward_cpu);

static void check_attention_backward(fv_check *check, void *args) {
    fv_attention_backward_args *a = args;
    unsigned type = fv_type_of(&a->in.q);
    fv_check_attention_inputs(check, &a->in);
    fv_check_attention_results(check, &a->in, &a->out, &a->lse, FV_INPUT);
    fv_check_tensor(check, "dout", &a->dout, "T, H, d_v", type, FV_ROWS);
    fv_check_tensor(check, "dq", &a->dq, "T, H, D", type, FV_OUTPUT | FV_ROWS);
    if (a->in.kv.shape[0] == 0) fv_default_to_no_rows(&a->dkv, &a->in.q);
    if (a->in.window_kv.shape[0] == 0) fv_default_to_no_rows(&a->d_window_kv, &a->in.q);
    fv_check_tensor(check, "dkv", &a->dkv, "N, D", type | FV_TYPE(FV_FLOAT32), FV_OUTPUT | FV_ROWS);
    fv_check_tensor(check, "d_window_kv", &a->d_window_kv, "Nw, D", type | FV_TYPE(FV_FLOAT32),
                    FV_OUTPUT | FV_ROWS);
    fv_check_tensor(check, "d_sink", &a->d_sink, "H", FV_TYPE(FV_FLOAT32), FV_OUTPUT | FV_OPTIONAL);
    if (fv_present(&a->mass)) fv_check_mass(check, &a->in, &a->mass);
    if (a->scratch_limit == 0) a->scratch_limit = (size_t)2 << 30;
}

static const fv_op attention_backward = {
    "attention_backward",
    sizeof(fv_attention_backward_args),
    check_attention_backward,
    {&fv_attention_backward_sm90, &fv_attention_backward_sm80, &fv_attention_backward_cpu}};

fv_status fv_attention_backward_plan(const fv_attention_backward_args *args, fv_plan *plan) {
    return fv_plan_op(&attention_backward, args, plan);
}

fv_status fv_attention_backward(const fv_attention_backward_args *args, void *work, size_t bytes,
                                void *stream) {
    return fv_run_op(&attention_backward, args, work, bytes, stream);
}
