/* The emulation of src/gpu/ptx/map_edits.cuh. */
#pragma once

#include "gpu/ptx/tensor_map.cuh"

FV_DEVICE void fv_set_map_data(fv_tensor_map *map, const void *data, FV_SITE) {
    if ((uintptr_t)data % 16) emu::fail(site, "a tensor map of data at %p", data);
    map->stack.data = data;
}

FV_DEVICE void fv_set_map_rows(fv_tensor_map *map, int32_t row_bytes, int64_t row_stride, FV_SITE) {
    if (row_bytes < 1 || row_stride % 16)
        emu::fail(site, "a tensor map of rows of %d bytes, %lld apart", row_bytes, (long long)row_stride);
    map->stack.row_bytes = row_bytes, map->stack.row_stride = row_stride;
}

FV_DEVICE void fv_publish_maps() {}
FV_DEVICE void fv_acquire_map(const fv_tensor_map *) {}
