#include "core/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

static const char *const backend_names[FV_BACKEND_COUNT] = {"cpu", "sm80", "sm90"};

const char *fv_version(void) { return FV_VERSION; }

const char *fv_backend_name(unsigned backends) {
    int bit = FV_BACKEND_COUNT - 1;
    while (bit > 0 && !(backends >> bit & 1)) bit--;
    return backend_names[bit];
}

fv_status fv_allowed_backends(unsigned *backends) {
    const char *forced = getenv("FOVEAL_BACKEND");
    *backends = ~0u;
    if (!forced || !forced[0]) return FV_OK;
    for (int bit = 0; bit < FV_BACKEND_COUNT; bit++) {
        *backends = 1u << bit;
        if (strcmp(forced, backend_names[bit]) == 0) return FV_OK;
    }
    return fv_fail(FV_INVALID, "FOVEAL_BACKEND must be cpu, sm80 or sm90, got \"%s\"", forced);
}

fv_status fv_query_device(int32_t index, fv_device *device) {
    *device = (fv_device){.index = index};
    if (index != FV_CPU) return fv_gpu_query(index, device);
    fv_cpu_query(device);
    return FV_OK;
}

fv_status fv_describe_device(int32_t device, fv_device_info *info) {
    if (!info) return fv_fail(FV_INVALID, "describe_device: info must point to an fv_device_info, got NULL");
    fv_device found;
    FV_TRY(fv_in_context(fv_query_device(device, &found), "describe_device"));
    *info = (fv_device_info){.capability = found.capability, .processors = found.processors};
    (void)snprintf(info->name, sizeof info->name, "%s", found.name);
    for (int bit = FV_BACKEND_COUNT - 1, count = 0; bit >= 0; bit--)
        if (found.backends >> bit & 1) info->backends[count++] = backend_names[bit];
    return FV_OK;
}
