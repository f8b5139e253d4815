/* Tensor maps in global memory, for matrices that only the device can find. One kernel copies a map that the
 * host made, changes it and publishes it. Each block of a later kernel must acquire it before its first use.
 */
#pragma once

#include "gpu/ptx/tensor_map.cuh"

FV_DEVICE void fv_set_map_data(fv_tensor_map *map, const void *data) {
    asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(map), "l"(data)
                 : "memory");
}

/* For a map of bytes. */
FV_DEVICE void fv_set_map_rows(fv_tensor_map *map, int32_t row_bytes, int64_t row_stride) {
    asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %1;\n"
                 "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %2;" ::"l"(map),
                 "r"(row_bytes), "l"(row_stride)
                 : "memory");
}

FV_DEVICE void fv_publish_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }

/* Drops what the multiprocessor remembers of an earlier map at this address. */
FV_DEVICE void fv_acquire_map(const fv_tensor_map *map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}
