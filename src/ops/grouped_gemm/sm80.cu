/* The grouped product with mma.sync. A block takes one tile, and each of its eight warps 64 x 64 of that. All
 * of them load, into as many stages as fit: two in 99 KB. The stages' memory then holds each warp's strip of
 * sums. */
#include "gpu/ptx/mma.cuh"
#include "ops/grouped_gemm/gpu_finish.cuh"
#include "ops/grouped_gemm/gpu_packed.cuh"

enum { THREADS = 256, MOST_STAGES = 3, STAGE_BYTES = (FV_LEFT_ROWS + FV_RIGHT_ROWS) * FV_PANEL_ROW_BYTES };

struct sm80_params {
    fv_product product;
    int stages;
};

/* [16 left rows][8 right rows] */
typedef float warp_sums[4][8][4];

FV_DEVICE int left_panel() { return (int)threadIdx.x / 32 % 2; }
FV_DEVICE int right_panel() { return (int)threadIdx.x / 64; }

/* Rows 16 * band and on of a panel, for one step. Register 2 * j + i has rows 8 * i on and values 8 * j
 * on. */
FV_DEVICE void load_square(uint32_t (&r)[4], const char *panel, bool transposed, int band, int step) {
    const int row = fv_lane() % 8, i = fv_lane() / 8 % 2, j = fv_lane() / 16;
    if (transposed)
        fv_load_matrices<true>(r,
                               fv_shared_address(panel) + fv_swizzle(16 * step + 8 * j + row, 2 * band + i));
    else
        fv_load_matrices<false>(r,
                                fv_shared_address(panel) + fv_swizzle(16 * band + 8 * i + row, 2 * step + j));
}

FV_DEVICE void multiply_step(warp_sums &d, const uint32_t (&a)[4][4], const char *right, bool transposed,
                             int step) {
#pragma unroll
    for (int band = 0; band < 4; band++) {
        uint32_t b[4];
        load_square(b, right + right_panel() * FV_PANEL_BYTES, transposed, band, step);
#pragma unroll
        for (int e = 0; e < 8; e++)
            fv_mma<FV_BFLOAT16>(d[e / 2][2 * band + e % 2], a[e / 2], b[e % 2], b[2 + e % 2]);
    }
}

template <bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED>
FV_DEVICE void multiply_bfloat16(warp_sums &d, const char *left, const char *right) {
#pragma unroll 2
    for (int step = 0; step < 4; step++) {
        uint32_t a[4][4];
#pragma unroll
        for (int band = 0; band < 4; band++)
            load_square(a[band], left + left_panel() * FV_PANEL_BYTES, LEFT_TRANSPOSED, band, step);
        multiply_step(d, a, right, RIGHT_TRANSPOSED, step);
    }
}

template <int BITS>
FV_DEVICE void multiply_stage(const fv_product &p, warp_sums &d, const char *right, int stage, int depth) {
    const char *left = right + FV_RIGHT_STAGE_BYTES;
    if constexpr (BITS == 16) {
        if (p.left_layout.transposed && p.right_layout.transposed)
            return multiply_bfloat16<true, true>(d, left, right);
        if (p.left_layout.transposed) return multiply_bfloat16<true, false>(d, left, right);
        if (p.right_layout.transposed) return multiply_bfloat16<false, true>(d, left, right);
        multiply_bfloat16<false, false>(d, left, right);
    } else {
        const fv_decoder decoder =
            fv_decoder_of<BITS>(p.left.data.dtype, p.left.scales.dtype, p.left_layout, fv_lane());
        fv_codes<BITS> codes[4];
#pragma unroll
        for (int band = 0; band < 4; band++)
            codes[band] = fv_read_codes<BITS>(decoder, left, left + fv_left_data_bytes(BITS),
                                              4 * left_panel() + band, stage, depth);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t a[4][4];
#pragma unroll
            for (int band = 0; band < 4; band++) fv_decode_step(decoder, codes[band], step, a[band]);
            multiply_step(d, a, right, false, step);
        }
    }
}

template <int BITS>
FV_DEVICE void multiply_tile(const fv_product &p, const fv_tile &tile, int slots, warp_sums &d) {
    const int thread = (int)threadIdx.x, depth = tile.depth, stages = fv_stage_count(depth),
              ahead = slots - 1;
    const bool busy = depth > 0 && right_panel() * FV_TILE_ROWS < tile.right_rows;
    fv_cursor left = fv_start_cursor<BITS>(tile.left, p.left_layout, fv_left_cut(p, tile), thread);
    fv_cursor right = fv_start_cursor<16>(tile.right, p.right_layout, fv_right_cut(p, tile), thread);
    const uint8_t *scales =
        BITS < 16 ? fv_row_scales(tile.scales, p.left_layout, fv_left_cut(p, tile), thread % FV_LEFT_ROWS)
                  : NULL;
#pragma unroll 1
    for (int stage = -ahead, slot = 0; stage < stages; stage++) {
        if (ahead == 1) fv_copy_wait<0>();
        fv_copy_wait<MOST_STAGES - 2>();
        __syncthreads();
        if (stage + ahead < stages) {
            char *to = fv_shared_memory() + slot * STAGE_BYTES;
            fv_copy_stage<THREADS, 16, FV_RIGHT_ROWS>(to, &right, p.right_layout, thread);
            fv_copy_stage<THREADS, BITS, FV_LEFT_ROWS>(to + FV_RIGHT_STAGE_BYTES, &left, p.left_layout,
                                                       thread);
            if (BITS < 16 && thread < FV_LEFT_ROWS)
                fv_copy_scales<BITS>(to + FV_RIGHT_STAGE_BYTES + fv_left_data_bytes(BITS), scales,
                                     p.left_layout, stage + ahead, thread);
        }
        fv_copy_commit();
        /* The slot that is filled next is the one that is multiplied now. */
        slot = slot == ahead ? 0 : slot + 1;
        if (stage >= 0 && busy)
            multiply_stage<BITS>(p, d, fv_shared_memory() + slot * STAGE_BYTES, stage, depth);
    }
}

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
        fv_finish_strip<false, FV_ANY_RESULTS>(p, tile, strips + index % 2 * FV_STRIP_BYTES, own,
                                               fv_load_row_factors(p.results, own), &largest);
    }
    fv_report_largest(p.results, tile.expert, largest);
}

FV_KERNEL(THREADS, 1) grouped_product_sm80(FV_PARAMS(sm80_params) params) {
    const fv_product &p = params.product;
    fv_tile &tile = *(fv_tile *)(fv_shared_memory() + params.stages * STAGE_BYTES);
    if (threadIdx.x == 0) tile = fv_tile_at(p, fv_list_of(p), (int)blockIdx.x, {1, 0, 0, true});
    __syncthreads();
    if (tile.depth < 0) return;
    warp_sums d = {};
    if (p.left_layout.bits == 16)
        multiply_tile<16>(p, tile, params.stages, d);
    else if (p.left_layout.bits == 8)
        multiply_tile<8>(p, tile, params.stages, d);
    else
        multiply_tile<4>(p, tile, params.stages, d);
    __syncthreads();
    finish_tile(p, tile, d);
}

static fv_status multiply_window(const fv_product &p, const fv_call *call) {
    FV_TRY(fv_prepare_window(p, call));
    const int stages =
        (int)fv_min((call->device.shared_bytes - (int)sizeof(fv_tile)) / STAGE_BYTES, MOST_STAGES);
    return fv_launch(grouped_product_sm80, fv_most_tickets(&p, 1), THREADS,
                     stages * STAGE_BYTES + sizeof(fv_tile), call, sm80_params{p, stages});
}

FV_GROUPED_IMPL(fv_grouped_gemm_sm80, FV_BACKEND_SM80, fv_gemm_product, multiply_window);
FV_GROUPED_IMPL(fv_grouped_glu_backward_sm80, FV_BACKEND_SM80, fv_glu_backward_product, multiply_window);
FV_GROUPED_IMPL(fv_grouped_wgrad_sm80, FV_BACKEND_SM80, fv_wgrad_product, multiply_window);
