/* The emulation of src/gpu/ptx/tensor_map.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

typedef struct {
    const char *data;
    int64_t rows, stride_bytes;
    int row_bytes, tile_rows;
} fv_tensor_map;

static inline fv_status fv_map_rows(fv_tensor_map *map, const void *data, int64_t rows, int row_bytes,
                                    int64_t stride_bytes, int tile_rows) {
    if ((uintptr_t)data % 16 || stride_bytes % 16 || stride_bytes >> 40 || rows < 1 || tile_rows > 256)
        return fv_fail(FV_DEVICE_ERROR, "no tensor map describes these rows");
    *map = {(const char *)data, rows, stride_bytes, row_bytes, tile_rows};
    return FV_OK;
}

FV_DEVICE void fv_tile_load(uint32_t to, const fv_tensor_map *map, int row, int byte, uint32_t barrier,
                            FV_SITE) {
    if (row < 0 || byte < 0 || byte + 128 > map->row_bytes)
        emu::fail(site, "a tile at row %d, byte %d", row, byte);
    emu::tile_load(to, map->data + row * map->stride_bytes + byte, map->stride_bytes, map->tile_rows,
                   map->rows - row, barrier, site);
}
