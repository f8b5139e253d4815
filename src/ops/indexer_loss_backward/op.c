/* Hopper has one pass for some shapes, beside its slot_scores_backward. Otherwise this is its three steps. */
#include "core/dispatch.h"
#include "core/inputs.h"

FV_DECLARE_IMPL(fv_indexer_loss_backward_sm90);

static void check_indexer_loss_backward(fv_check *check, void *args) {
    fv_indexer_loss_backward_args *a = args;
    fv_check_slot_inputs(check, &a->in);
    fv_check_tensor(check, "mass", &a->mass, "T, K", FV_TYPE(FV_FLOAT32), FV_INPUT);
    fv_check_slot_gradients(check, &a->in, &a->factors, &a->dq, &a->dk, &a->d_weights);
    fv_check_tensor(check, "loss", &a->loss, "T", FV_TYPE(FV_FLOAT32), FV_OUTPUT);
}

typedef struct {
    fv_slot_scores_args scores;
    fv_indexer_loss_args loss;
    fv_slot_scores_backward_args gradients;
} steps;

/* The scores are the first thing in the workspace, and their gradient takes their place. The rest is for
 * each step in turn. */
static steps lay_out(const fv_indexer_loss_backward_args *a, fv_arena *arena) {
    const fv_slot_inputs *in = &a->in;
    void *place = fv_arena_take(arena, fv_element_count(&a->mass) * (int64_t)sizeof(float));
    fv_tensor scores = fv_contiguous(place, FV_FLOAT32, a->mass.device, 2, a->mass.shape);
    steps s = {.scores = {sizeof s.scores, *in, scores},
               .loss = {sizeof s.loss, scores, a->mass, in->indices, in->lengths, in->k.shape[0], a->loss,
                        .d_scores = scores},
               .gradients = {sizeof s.gradients, *in, scores, a->factors, a->dq, a->dk, a->d_weights,
                             a->deterministic}};
    return s;
}

static size_t workspace(const void *args, const fv_device *device) {
    (void)device;
    fv_arena arena = {(char *)FV_WORK_ALIGNMENT, 0}; /* the steps' checks refuse a null tensor */
    steps s = lay_out(args, &arena);
    /* A step that cannot be planned says why when it is run. */
    fv_plan plans[3] = {0};
    (void)fv_slot_scores_plan(&s.scores, &plans[0]);
    (void)fv_indexer_loss_plan(&s.loss, &plans[1]);
    (void)fv_slot_scores_backward_plan(&s.gradients, &plans[2]);
    int64_t most = 0;
    for (int i = 0; i < 3; i++) most = fv_max(most, (int64_t)plans[i].workspace_bytes);
    fv_arena_take(&arena, most);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    fv_arena arena = {call->work, 0};
    steps s = lay_out(args, &arena);
    void *work = fv_arena_take(&arena, 0);
    FV_TRY(fv_slot_scores(&s.scores, work, FV_PLANNED_BYTES, call->stream));
    FV_TRY(fv_indexer_loss(&s.loss, work, FV_PLANNED_BYTES, call->stream));
    return fv_slot_scores_backward(&s.gradients, work, FV_PLANNED_BYTES, call->stream);
}

static const fv_impl in_steps = {FV_BACKEND_CPU | FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, workspace, run};

static const fv_op indexer_loss_backward = {"indexer_loss_backward",
                                            sizeof(fv_indexer_loss_backward_args),
                                            check_indexer_loss_backward,
                                            {&fv_indexer_loss_backward_sm90, &in_steps}};

fv_status fv_indexer_loss_backward_plan(const fv_indexer_loss_backward_args *args, fv_plan *plan) {
    return fv_plan_op(&indexer_loss_backward, args, plan);
}

fv_status fv_indexer_loss_backward(const fv_indexer_loss_backward_args *args, void *work, size_t bytes,
                                   void *stream) {
    return fv_run_op(&indexer_loss_backward, args, work, bytes, stream);
}
