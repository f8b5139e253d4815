/* Hopper's copies of whole tiles from a matrix in global memory. */
#pragma once

#include <cudaTypedefs.h>

#include "gpu/ptx/launch.cuh"

/* Lives in a kernel's parameters. */
typedef CUtensorMap fv_tensor_map;

/* Matrices of one shape, evenly spaced. No extent is 0, and the address and strides are multiples of 16. */
struct fv_stack {
    const void *data;
    int64_t matrices, rows, row_bytes;
    int64_t matrix_stride, row_stride; /* in bytes */
    bool paired; /* a load also brings the other half of each 256 bytes into L2, which suits device memory */
};

struct fv_stack_place {
    int matrix, row, byte;
};

static inline fv_status fv_map_axes(fv_tensor_map *map, int axes, fv_stack s, int tile_rows,
                                    int tile_matrices, int tile_bytes = 128, bool floats = false) {
    const int size = floats ? 4 : 1;
    /* Asked for by name, so that the library loads without a driver. */
    void *encode = NULL;
    FV_TRY(fv_cuda_status(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, NULL)));
    if (!encode) return fv_cuda_status(cudaErrorInsufficientDriver);
    cuuint64_t shape[] = {(cuuint64_t)s.row_bytes / size, (cuuint64_t)s.rows, (cuuint64_t)s.matrices};
    cuuint64_t strides[] = {(cuuint64_t)s.row_stride, (cuuint64_t)s.matrix_stride};
    cuuint32_t tile[] = {(cuuint32_t)tile_bytes / size, (cuuint32_t)tile_rows, (cuuint32_t)tile_matrices},
               steps[] = {1, 1, 1};
    CUresult result;
    for (bool first = true;; first = false) {
        result = ((PFN_cuTensorMapEncodeTiled_v12000)encode)(
            map, floats ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, (cuuint32_t)axes,
            (void *)s.data, shape, strides, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            tile_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
            s.paired ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        if (result != CUDA_ERROR_INVALID_CONTEXT || !first) break;
        /* The runtime gives a new thread its context only at the first call that needs one. */
        int device;
        FV_TRY(fv_cuda_status(cudaGetDevice(&device)));
        FV_TRY(fv_cuda_status(cudaSetDevice(device)));
    }
    if (result == CUDA_SUCCESS) return FV_OK;
    return fv_fail(FV_DEVICE_ERROR, "CUDA: cuTensorMapEncodeTiled failed with error %d", (int)result);
}

/* A tile less than 128 bytes wide is no panel: its rows land one after another, with no swizzle. */
static inline fv_status fv_map_stack(fv_tensor_map *map, fv_stack stack, int tile_rows, int tile_matrices = 1,
                                     int tile_bytes = 128) {
    return fv_map_axes(map, 3, stack, tile_rows, tile_matrices, tile_bytes);
}

/* For fv_stack_store_floats. */
static inline fv_status fv_map_floats(fv_tensor_map *map, fv_stack stack, int tile_rows) {
    return fv_map_axes(map, 3, stack, tile_rows, 1, 128, true);
}

/* One matrix, for fv_tile_load. */
static inline fv_status fv_map_rows(fv_tensor_map *map, const void *data, int64_t rows, int row_bytes,
                                    int64_t stride_bytes, int tile_rows) {
    return fv_map_axes(map, 2, {data, 1, rows, row_bytes, 0, stride_bytes}, tile_rows, 1);
}

/* Spares a map's first copy the wait for it. */
FV_DEVICE void fv_prefetch_map(const fv_tensor_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/* Copies bytes [byte, byte + 128) of `tile_rows` rows into a panel (gpu/tile/swizzle.cuh). Rows outside the
 * matrix become zeros, and their bytes count on the barrier too. */
FV_DEVICE void fv_tile_load(uint32_t to, const fv_tensor_map *map, int row, int byte, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(map), "r"(byte), "r"(row), "r"(barrier)
                 : "memory");
}

/* The same from each of `tile_matrices` matrices of a stack. Bytes past the end of a row become zeros too. */
FV_DEVICE void fv_stack_load(uint32_t to, const fv_tensor_map *map, fv_stack_place at, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier)
                 : "memory");
}

/* What L2 does with a tile: one that is wanted only `once` is evicted first. For any other, evict_normal is
 * not what a copy with no policy gets: it costs an operand that many blocks read up to a tenth. */
FV_DEVICE uint64_t fv_cache_policy(bool once) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(normal));
    return once ? first : normal;
}

FV_DEVICE void fv_stack_load(uint32_t to, const fv_tensor_map *map, fv_stack_place at, uint32_t barrier,
                             uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier), "l"(policy)
                 : "memory");
}

/* fv_stack_load for bytes that are contiguous, and need no map. Addresses and sizes are multiples of 16. */
FV_DEVICE void fv_bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

/* A bulk store of a panel, less what lies outside the matrix. */
FV_DEVICE void fv_stack_store(const fv_tensor_map *map, fv_stack_place at, uint32_t from, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], "
                 "[%4], %5;" ::"l"(map),
                 "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(from), "l"(policy)
                 : "memory");
}

/* The same for float32, which may also be added to what is there, each number atomically. */
FV_DEVICE void fv_stack_store_floats(const fv_tensor_map *map, fv_stack_place at, uint32_t from, bool add) {
    at.byte >>= 2;
    if (!add) return fv_stack_store(map, at, from, fv_cache_policy(false));
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            map),
        "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(from)
        : "memory");
}
