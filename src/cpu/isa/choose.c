/* Which instruction set runs. */
#include <stdlib.h>
#include <string.h>

#include "cpu/isa/sets.h"

#ifdef __x86_64__
/* Every processor with these has F16C too. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi");
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}
#endif

/* Fastest first. */
static const struct {
    const fv_kernels *kernels;
    bool (*runs_here)(void);
} sets[] = {
#ifdef __x86_64__
    {&fv_avx512_kernels, has_avx512},
    {&fv_avx2_kernels, has_avx2},
#endif
    {&fv_portable_kernels, NULL},
};

const fv_kernels *fv_cpu_kernels(void) {
    const char *forced = getenv("FOVEAL_CPU_ISA");
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++) {
        bool allowed = !forced || !forced[0] || strcmp(forced, sets[i].kernels->name) == 0;
        if (allowed && (!sets[i].runs_here || sets[i].runs_here())) return sets[i].kernels;
    }
    return NULL;
}

const char *fv_cpu_refusal(const void *args, const fv_device *device) {
    (void)args, (void)device;
    if (fv_cpu_kernels()) return NULL;
    return "needs FOVEAL_CPU_ISA to be unset, or one of portable, avx2 and avx512 that this processor has";
}
