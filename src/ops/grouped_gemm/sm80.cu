/* The grouped product with mma.sync. A block takes one tile, and each of its eight warps 64 x 64 of that. All
 * of them load, into as many slots as fit: two in 99 KB. The slots' memory then holds each warp's strips of
 * sums. */
#include "ops/grouped_gemm/gpu_finish.cuh"
#include "ops/grouped_gemm/sm80_multiply.cuh"

struct sm80_params {
    fv_product product;
    int slots, tile_offset;
};

/* Writes rows 16 * index and on of the warp's part of the result. */
FV_DEVICE void write_strip(char *strip, bool flipped, const warp_sums &d, float factor, int index) {
    const int left = fv_lane() / 4, right = 2 * (fv_lane() % 4);
#pragma unroll
    for (int e = 0; e < 32; e++) {
        const int row = left + 8 * (e / 2 % 2), column = right + e % 2, eighth = e / 4;
        if (flipped)
            *(float *)(strip + fv_piece_offset(true, 16 * (eighth / 2) + row, 8 * (eighth % 2) + column)) =
                d[eighth / 2][2 * index + eighth % 2][e % 4] * factor;
        else
            *(float *)(strip + fv_piece_offset(false, row, 8 * eighth + column)) =
                d[index][eighth][e % 4] * factor;
    }
}

FV_DEVICE void finish_tile(const fv_product &p, const fv_tile &tile, const warp_sums &d) {
    char *strips = fv_shared_memory() + threadIdx.x / 32 * 2 * FV_STRIP_BYTES;
    const fv_area area = fv_area_of(p, tile, left_panel() * FV_TILE_ROWS, right_panel() * FV_TILE_ROWS);
    fv_largest largest = {};
#pragma unroll 1
    for (int index = 0; index < 4; index++) fv_prefetch_pre(p, fv_skip_rows(area, index * FV_STRIP_ROWS));
#pragma unroll 1
    for (int index = 0; index < 4; index++) {
        __syncwarp();
        if (index == 0)
            write_strip(strips, p.flipped, d, tile.factor, 0),
                write_strip(strips + FV_STRIP_BYTES, p.flipped, d, tile.factor, 1);
        if (index == 2)
            write_strip(strips, p.flipped, d, tile.factor, 2),
                write_strip(strips + FV_STRIP_BYTES, p.flipped, d, tile.factor, 3);
        __syncwarp();
        const fv_area own = fv_skip_rows(area, index * FV_STRIP_ROWS);
        fv_finish_strip<false>(p, tile, strips + index % 2 * FV_STRIP_BYTES, own,
                               fv_load_row_factors(p.results, own), &largest);
    }
    fv_report_largest(p.results, tile.expert, largest);
}

FV_KERNEL(THREADS, 1) grouped_product_sm80(FV_PARAMS(sm80_params) params) {
    const fv_product &p = params.product;
    fv_tile &tile = *(fv_tile *)(fv_shared_memory() + params.tile_offset);
    if (threadIdx.x == 0) tile = fv_tile_at(p, fv_list_of(p), (int)blockIdx.x, {1, 0, 0, true});
    __syncthreads();
    if (tile.depth < 0) return;
    warp_sums d = {};
    multiply(p, tile, params.slots, d);
    __syncthreads();
    finish_tile(p, tile, d);
}

static fv_status multiply_window(const fv_product &p, const fv_call *call) {
    FV_TRY(fv_prepare_window(p, call));
    const int bits = p.left_layout.bits,
              room = call->device.shared_bytes - decoded_bytes(bits) - (int)sizeof(fv_tile);
    const int slots = (int)fv_min(room / slot_bytes(bits), MOST_SLOTS),
              tile_offset = slots * slot_bytes(bits) + decoded_bytes(bits);
    return fv_launch(grouped_product_sm80, fv_most_tickets(&p, 1), THREADS, tile_offset + sizeof(fv_tile),
                     call, sm80_params{p, slots, tile_offset});
}

FV_GROUPED_IMPL(fv_grouped_gemm_sm80, FV_BACKEND_SM80, fv_gemm_product, multiply_window);
FV_GROUPED_IMPL(fv_grouped_glu_backward_sm80, FV_BACKEND_SM80, fv_glu_backward_product, multiply_window);
FV_GROUPED_IMPL(fv_grouped_wgrad_sm80, FV_BACKEND_SM80, fv_wgrad_product, multiply_window);
