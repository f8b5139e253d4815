/* The path of every call: check the arguments, choose a back end, lay out the workspace, run. */
#pragma once

#include "core/backend.h"
#include "core/check.h"

#define FV_MAX_IMPLS 3

typedef struct {
    const char *name;
    size_t args_size;
    void (*check)(fv_check *check, void *args);
    const fv_impl *impls[FV_MAX_IMPLS]; /* fastest first; NULL where this build lacks one */
} fv_op;

/* Weak, so that the address of a back end that the build leaves out is NULL. */
#define FV_DECLARE_IMPL(name) extern const fv_impl name __attribute__((weak))

/* The size of workspace that an operator gives to another, for which its own plan has made room. */
#define FV_PLANNED_BYTES SIZE_MAX

fv_status fv_plan_op(const fv_op *op, const void *args, fv_plan *plan);
fv_status fv_run_op(const fv_op *op, const void *args, void *work, size_t bytes, void *stream);
