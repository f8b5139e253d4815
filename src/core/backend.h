/* What a back end gives for an operator, and how it divides its workspace. */
#pragma once

#include "core/device.h"
#include "core/error.h"
#include "core/tensor.h"

/* `args` is the operator's public struct, checked, with dense rows where the operator asked for them. Any
 * extent that the checks allow to be zero may be zero. */
typedef struct {
    unsigned backends;
    /* Why this call cannot run here, such as "needs D 512 or 576"; NULL if it can. Optional. */
    const char *(*refusal)(const void *args, const fv_device *device);
    size_t (*workspace)(const void *args, const fv_device *device); /* optional */
    fv_status (*run)(const void *args, const fv_call *call);
} fv_impl;

#define FV_WORK_ALIGNMENT 256

/* One function lays a workspace out for both sizing and running: with no base it only counts. */
typedef struct {
    char *base;
    size_t used;
} fv_arena;

static inline void *fv_arena_take(fv_arena *arena, int64_t bytes) {
    void *taken = (void *)((uintptr_t)arena->base + arena->used);
    arena->used += (size_t)fv_round_up(bytes, FV_WORK_ALIGNMENT);
    return taken;
}

#ifdef __cplusplus
#define FV_IMPL extern "C" const fv_impl
#else
#define FV_IMPL const fv_impl
#endif
