#include "core/dispatch.h"

#include <stdio.h>
#include <string.h>

enum { MAX_ARGS_BYTES = 4096 };

typedef struct {
    /* A copy of the caller's struct, so that checks may tidy it and copied inputs may replace its tensors. */
    union {
        char bytes[MAX_ARGS_BYTES];
        max_align_t alignment;
    } args;
    fv_check check;
    fv_call call;
    const fv_impl *impl;
    fv_plan plan;
} prepared;

static fv_status read_args(const fv_op *op, const void *args, prepared *p) {
    if (!args) return fv_fail(FV_INVALID, "args must point to an fv_%s_args, got NULL", op->name);
    size_t size = *(const size_t *)args;
    if (size != op->args_size || size > sizeof p->args)
        return fv_fail(FV_INVALID, "args.size must be sizeof(fv_%s_args), which is %zu in foveal %s, got %zu",
                       op->name, op->args_size, FV_VERSION, size);
    memcpy(&p->args, args, size);
    op->check(&p->check, &p->args);
    return p->check.status;
}

static fv_status choose_impl(const fv_op *op, prepared *p) {
    const fv_device *device = &p->call.device;
    unsigned allowed;
    FV_TRY(fv_allowed_backends(&allowed));
    const char *refusals[FV_MAX_IMPLS] = {NULL};
    for (int i = 0; i < FV_MAX_IMPLS; i++) {
        const fv_impl *impl = op->impls[i];
        unsigned usable = impl ? impl->backends & device->backends & allowed : 0;
        if (!usable) continue;
        refusals[i] = impl->refusal ? impl->refusal(&p->args, device) : NULL;
        if (!refusals[i]) {
            p->impl = impl;
            p->plan.backend = fv_backend_name(usable);
            return FV_OK;
        }
    }
    char reasons[256] = "";
    for (int i = 0; i < FV_MAX_IMPLS; i++) {
        if (!refusals[i]) continue;
        size_t used = strlen(reasons);
        (void)snprintf(reasons + used, sizeof reasons - used, "%s%s %s", used ? "; " : "",
                       fv_backend_name(op->impls[i]->backends & device->backends & allowed), refusals[i]);
    }
    if (reasons[0]) return fv_fail(FV_UNSUPPORTED, "no back end takes this call: %s", reasons);
    if (device->backends && !(device->backends & allowed))
        return fv_fail(FV_UNSUPPORTED,
                       "FOVEAL_BACKEND is %s, which does not run on the device that %s is on (%s)",
                       fv_backend_name(allowed), p->check.first, device->name);
    return fv_fail(FV_UNSUPPORTED, "this build has no back end for %s (compute capability %d.%d)",
                   device->name, device->capability / 10, device->capability % 10);
}

/* A tensor less the repeats of its broadcast rows, such as the gradient of a sum has. */
static fv_tensor distinct_rows(const fv_tensor *t) {
    fv_tensor rows = *t;
    for (int axis = 0; axis < t->ndim - 1; axis++)
        if (t->stride[axis] == 0) rows.shape[axis] = 1;
    return rows;
}

static void *take_copy(fv_arena *arena, const fv_tensor *t) {
    fv_tensor rows = distinct_rows(t);
    return fv_arena_take(arena, fv_element_count(&rows) * fv_dtype_bytes(t->dtype));
}

/* Replaces an input by a copy with dense rows. */
static fv_status copy_input(fv_tensor *t, void *to, const fv_call *call) {
    fv_tensor rows = distinct_rows(t);
    if (t->device == FV_CPU)
        fv_cpu_copy(&rows, to);
    else
        FV_TRY(fv_gpu_copy(&rows, to, call));
    fv_tensor copy = fv_contiguous(to, (fv_dtype)t->dtype, t->device, t->ndim, rows.shape);
    t->data = to;
    for (int axis = 0; axis < t->ndim; axis++)
        t->stride[axis] = rows.shape[axis] == t->shape[axis] ? copy.stride[axis] : 0;
    return FV_OK;
}

static fv_status prepare(const fv_op *op, const void *args, prepared *p) {
    p->check = (fv_check){0};
    FV_TRY(read_args(op, args, p));
    FV_TRY(fv_query_device(p->check.device, &p->call.device));
    FV_TRY(choose_impl(op, p));
    fv_arena arena = {NULL, 0};
    for (int i = 0; i < p->check.copy_count; i++) take_copy(&arena, p->check.copies[i]);
    if (p->impl->workspace) arena.used += p->impl->workspace(&p->args, &p->call.device);
    p->plan.workspace_bytes = arena.used ? arena.used + FV_WORK_ALIGNMENT - 1 : 0;
    return FV_OK;
}

static fv_status copy_and_run(prepared *p, char *work) {
    fv_arena arena = {work ? work + (-(uintptr_t)work & (FV_WORK_ALIGNMENT - 1)) : NULL, 0};
    for (int i = 0; i < p->check.copy_count; i++)
        FV_TRY(copy_input(p->check.copies[i], take_copy(&arena, p->check.copies[i]), &p->call));
    p->call.work = fv_arena_take(&arena, 0);
    return p->impl->run(&p->args, &p->call);
}

static fv_status run(const fv_op *op, const void *args, void *work, size_t bytes, void *stream) {
    prepared p;
    FV_TRY(prepare(op, args, &p));
    if (!work) bytes = 0;
    if (bytes < p.plan.workspace_bytes)
        return fv_fail(FV_INVALID, "the workspace must have %zu bytes, got %zu", p.plan.workspace_bytes,
                       bytes);
    p.call.stream = stream;
    if (p.check.device == FV_CPU) return copy_and_run(&p, work);

    int32_t previous;
    FV_TRY(fv_gpu_switch(p.check.device, &previous));
    fv_status status = copy_and_run(&p, work);
    if (previous != p.check.device) FV_TRY(fv_gpu_switch(previous, &previous));
    return status;
}

fv_status fv_plan_op(const fv_op *op, const void *args, fv_plan *plan) {
    if (!plan) return fv_fail(FV_INVALID, "%s: plan must point to an fv_plan, got NULL", op->name);
    prepared p;
    FV_TRY(fv_in_context(prepare(op, args, &p), op->name));
    *plan = p.plan;
    return FV_OK;
}

fv_status fv_run_op(const fv_op *op, const void *args, void *work, size_t bytes, void *stream) {
    return fv_in_context(run(op, args, work, bytes, stream), op->name);
}
