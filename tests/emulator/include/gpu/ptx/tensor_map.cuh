/* The emulation of src/gpu/ptx/tensor_map.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

struct fv_stack {
    const void *data;
    int64_t matrices, rows, row_bytes;
    int64_t matrix_stride, row_stride;
    bool paired;
};

struct fv_stack_place {
    int matrix, row, byte;
};

typedef struct {
    fv_stack stack;
    int tile_rows, tile_matrices, tile_bytes;
} fv_tensor_map;

static inline fv_status fv_map_stack(fv_tensor_map *map, fv_stack s, int tile_rows, int tile_matrices = 1,
                                     int tile_bytes = 128) {
    if (((uintptr_t)s.data | s.row_stride | s.matrix_stride) % 16 || (s.row_stride | s.matrix_stride) >> 40 ||
        s.matrices < 1 || s.rows < 1 || s.row_bytes < 1 || tile_rows > 256 || tile_bytes % 16 ||
        tile_bytes > 128)
        return fv_fail(FV_DEVICE_ERROR, "no tensor map describes these rows");
    *map = {s, tile_rows, tile_matrices, tile_bytes};
    return FV_OK;
}

static inline fv_status fv_map_floats(fv_tensor_map *map, fv_stack stack, int tile_rows) {
    return fv_map_stack(map, stack, tile_rows);
}

static inline fv_status fv_map_rows(fv_tensor_map *map, const void *data, int64_t rows, int row_bytes,
                                    int64_t stride_bytes, int tile_rows) {
    return fv_map_stack(map, {data, 1, rows, row_bytes, 0, stride_bytes}, tile_rows);
}

FV_DEVICE void fv_prefetch_map(const fv_tensor_map *) {}

FV_DEVICE emu::Tile fv_tile_of(const fv_tensor_map *map, fv_stack_place at, emu::Site site) {
    const fv_stack &s = map->stack;
    if (at.matrix < 0 || at.byte < 0 || at.byte % 16)
        emu::fail(site, "a tile at matrix %d, row %d, byte %d", at.matrix, at.row, at.byte);
    auto find = [=, height = map->tile_rows](int line, int offset) {
        int64_t matrix = (int64_t)at.matrix + line / height, row = (int64_t)at.row + line % height;
        int64_t byte = (int64_t)at.byte + offset,
                live = matrix < s.matrices && row >= 0 && row < s.rows ? s.row_bytes - byte : 0;
        if (live <= 0) return emu::Chunk{};
        return emu::Chunk{(char *)s.data + matrix * s.matrix_stride + row * s.row_stride + byte,
                          (uint32_t)min(live, 16)};
    };
    return {map->tile_rows * map->tile_matrices, find, map->tile_bytes};
}

/* On a card, a load with parts outside its map faults unless the map's own address can be read. */
FV_DEVICE emu::Tile fv_tile_to_load(const fv_tensor_map *map, fv_stack_place at, emu::Site site) {
    (void)*(const volatile char *)map->stack.data;
    return fv_tile_of(map, at, site);
}

FV_DEVICE void fv_stack_load(uint32_t to, const fv_tensor_map *map, fv_stack_place at, uint32_t barrier,
                             FV_SITE) {
    emu::tile_load(emu::OWN_BLOCK, to, fv_tile_to_load(map, at, site), barrier, site);
}

FV_DEVICE uint64_t fv_cache_policy(bool once) { return once; }

FV_DEVICE void fv_stack_load(uint32_t to, const fv_tensor_map *map, fv_stack_place at, uint32_t barrier,
                             uint64_t, FV_SITE) {
    fv_stack_load(to, map, at, barrier, site);
}

FV_DEVICE void fv_tile_load(uint32_t to, const fv_tensor_map *map, int row, int byte, uint32_t barrier,
                            FV_SITE) {
    fv_stack_load(to, map, {0, row, byte}, barrier, site);
}

FV_DEVICE void fv_bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier, FV_SITE) {
    if ((uintptr_t)from % 16) emu::fail(site, "a bulk load from %p", from);
    auto find = [=](int, int offset) { return emu::Chunk{(char *)from + offset, 16}; };
    emu::tile_load(emu::OWN_BLOCK, to, {1, find, (int)bytes}, barrier, site);
}

FV_DEVICE void fv_stack_store(const fv_tensor_map *map, fv_stack_place at, uint32_t from, uint64_t, FV_SITE) {
    if (at.row < 0) emu::fail(site, "a store at row %d", at.row);
    emu::tile_store(fv_tile_of(map, at, site), from, site);
}

FV_DEVICE void fv_stack_store_floats(const fv_tensor_map *map, fv_stack_place at, uint32_t from, bool add,
                                     FV_SITE) {
    if (at.row < 0) emu::fail(site, "a store at row %d", at.row);
    emu::tile_store(fv_tile_of(map, at, site), from, site, add);
}
