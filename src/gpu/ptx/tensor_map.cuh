/* Hopper's copies of whole tiles from a matrix in global memory. */
#pragma once

#include <cudaTypedefs.h>

#include "gpu/ptx/launch.cuh"

/* Lives in a kernel's parameters. */
typedef CUtensorMap fv_tensor_map;

/* Describes at least one row of `row_bytes`. The address and the stride are multiples of 16. */
static inline fv_status fv_map_rows(fv_tensor_map *map, const void *data, int64_t rows, int row_bytes,
                                    int64_t stride_bytes, int tile_rows) {
    /* Asked for by name, so that the library loads without a driver. */
    void *encode = NULL;
    FV_TRY(fv_cuda_status(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, NULL)));
    if (!encode) return fv_cuda_status(cudaErrorInsufficientDriver);
    cuuint64_t shape[] = {(cuuint64_t)row_bytes, (cuuint64_t)rows}, strides[] = {(cuuint64_t)stride_bytes};
    cuuint32_t tile[] = {128, (cuuint32_t)tile_rows}, steps[] = {1, 1};
    CUresult result = ((PFN_cuTensorMapEncodeTiled_v12000)encode)(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, (void *)data, shape, strides, tile, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result == CUDA_SUCCESS) return FV_OK;
    return fv_fail(FV_DEVICE_ERROR, "CUDA: cuTensorMapEncodeTiled failed with error %d", (int)result);
}

/* Copies bytes [byte, byte + 128) of `tile_rows` rows into a panel (gpu/tile/swizzle.cuh). Rows outside the
 * matrix become zeros, and their bytes count on the barrier too. */
FV_DEVICE void fv_tile_load(uint32_t to, const fv_tensor_map *map, int row, int byte, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(map), "r"(byte), "r"(row), "r"(barrier)
                 : "memory");
}
