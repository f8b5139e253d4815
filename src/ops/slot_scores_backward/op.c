#include "core/dispatch.h"
#include "core/inputs.h"

FV_DECLARE_IMPL(fv_slot_scores_backward_sm90);
FV_DECLARE_IMPL(fv_slot_scores_backward_sm80);
FV_DECLARE_IMPL(fv_slot_scores_backward_cpu);

static void check_slot_scores_backward(fv_check *check, void *args) {
    fv_slot_scores_backward_args *a = args;
    fv_check_slot_inputs(check, &a->in);
    fv_check_tensor(check, "d_scores", &a->d_scores, "T, K", FV_TYPE(FV_FLOAT32), FV_INPUT);
    fv_check_slot_gradients(check, &a->in, &a->factors, &a->dq, &a->dk, &a->d_weights);
}

static const fv_op slot_scores_backward = {
    "slot_scores_backward",
    sizeof(fv_slot_scores_backward_args),
    check_slot_scores_backward,
    {&fv_slot_scores_backward_sm90, &fv_slot_scores_backward_sm80, &fv_slot_scores_backward_cpu}};

fv_status fv_slot_scores_backward_plan(const fv_slot_scores_backward_args *args, fv_plan *plan) {
    return fv_plan_op(&slot_scores_backward, args, plan);
}

fv_status fv_slot_scores_backward(const fv_slot_scores_backward_args *args, void *work, size_t bytes,
                                  void *stream) {
    return fv_run_op(&slot_scores_backward, args, work, bytes, stream);
}
