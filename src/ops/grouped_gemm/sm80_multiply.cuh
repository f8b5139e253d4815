/* The main loop of the mma.sync kernel. With only two warps to a scheduler, each fetches a step's operands
 * while it multiplies those of the step before, and the two take turns at the copies and the decoding.
 *
 * Shared    slots    a stage of the right operand, and then of the left. A packed left one is the next stage
 *           decoded  a stage of a packed left operand, as registers. Each warp decodes 16 rows for all, and
 *                    writes one half of the stage while the other is read */
#pragma once

#include "gpu/ptx/mma.cuh"
#include "ops/grouped_gemm/gpu_packed.cuh"

enum { THREADS = 256, MOST_SLOTS = 3 };

FV_RULE constexpr int slot_bytes(int bits) {
    return (FV_RIGHT_STAGE_BYTES + fv_left_stage_bytes(bits) + 1023) & -1024;
}
FV_RULE constexpr int decoded_bytes(int bits) { return bits < 16 ? fv_left_data_bytes(16) : 0; }

/* [16 left rows][8 right rows] */
typedef float warp_sums[4][8][4];

/* A step of a warp's 64 rows of an operand, 16 at a time. */
typedef uint32_t warp_step[4][4];

FV_DEVICE int left_panel() { return (int)threadIdx.x / 32 % 2; }
FV_DEVICE int right_panel() { return (int)threadIdx.x / 64; }

/* Rows 16 * band and on of a panel, in the order in which fv_mma takes that operand. */
template <bool LEFT, bool TRANSPOSED>
FV_DEVICE void load_square(uint32_t (&r)[4], const char *panel, int band, int step) {
    const int line = fv_lane() % 8, first = fv_lane() / 8 % 2, second = fv_lane() / 16;
    const uint32_t own =
        fv_shared_address(panel) +
        (LEFT == TRANSPOSED ? fv_swizzle(8 * second + line, first) : fv_swizzle(8 * first + line, second));
    fv_load_matrices<TRANSPOSED>(r, (own ^ 2 * FV_CHUNK_BYTES * (TRANSPOSED ? band : step)) +
                                        16 * FV_PANEL_ROW_BYTES * (TRANSPOSED ? step : band));
}

FV_DEVICE void multiply_band(warp_sums &d, const warp_step &a, const uint32_t (&b)[4], int band) {
#pragma unroll
    for (int e = 0; e < 8; e++)
        fv_mma<FV_BFLOAT16>(d[e / 2][2 * band + e % 2], a[e / 2], b[2 * (e % 2)], b[2 * (e % 2) + 1]);
}

/* A thread's share of the copies. */
struct feed {
    fv_layout left_layout, right_layout;
    fv_cursor left, right;
    const uint8_t *scales;
};

template <int BITS, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED>
FV_DEVICE feed start_feed(const fv_product &p, const fv_tile &tile) {
    const int thread = (int)threadIdx.x;
    const fv_cut cut = fv_left_cut(p, tile);
    feed f = {p.left_layout, p.right_layout};
    f.left_layout.transposed = LEFT_TRANSPOSED, f.right_layout.transposed = RIGHT_TRANSPOSED;
    f.left = fv_start_cursor<BITS>(tile.left, f.left_layout, cut, thread);
    f.right = fv_start_cursor<16>(tile.right, f.right_layout, fv_right_cut(p, tile), thread);
    f.right.whole |= BITS < 16;
    if (BITS < 16) f.scales = fv_row_scales(tile.scales, f.left_layout, cut, thread % FV_LEFT_ROWS);
    return f;
}

template <int BITS>
FV_DEVICE void fill_slot(feed *f, char *slot, int stage, int stages) {
    const int thread = (int)threadIdx.x, left_stage = stage + (BITS < 16);
    char *left = slot + FV_RIGHT_STAGE_BYTES;
    if ((uint32_t)stage < (uint32_t)stages)
        fv_copy_stage<THREADS, 16, FV_RIGHT_ROWS>(slot, &f->right, f->right_layout, thread);
    if (left_stage < stages) {
        fv_copy_stage<THREADS, BITS, FV_LEFT_ROWS>(left, &f->left, f->left_layout, thread);
        if (BITS < 16 && thread < FV_LEFT_ROWS)
            fv_copy_scales<BITS>(left + fv_left_data_bytes(BITS), f->scales, f->left_layout, left_stage,
                                 thread);
    }
    fv_copy_commit();
}

FV_DEVICE uint4 *decoded_square(char *decoded, int band, int step) {
    return (uint4 *)decoded + step * THREADS + 32 * band + fv_lane();
}

template <int BITS>
FV_DEVICE void decode_half(const fv_decoder &decoder, const fv_codes<BITS> &codes, int half, char *decoded) {
#pragma unroll
    for (int step = 2 * half; step < 2 * half + 2; step++) {
        uint32_t a[4];
        fv_decode_step(decoder, codes, step, a);
        *decoded_square(decoded, (int)threadIdx.x / 32, step) = make_uint4(a[0], a[1], a[2], a[3]);
    }
}

/* The last step is left for the next stage, or the tile's end. */
struct operands {
    warp_step left[2], right;
};

/* Multiplies the step before `step`, and fetches that one. */
template <int BITS, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED>
FV_DEVICE void advance(warp_sums &d, operands *x, const char *slot, char *decoded, int step) {
#pragma unroll
    for (int band = 0; band < 4; band++) {
        uint32_t(&a)[4] = x->left[step % 2][band];
        if constexpr (BITS == 16) {
            load_square<true, LEFT_TRANSPOSED>(a, slot + FV_RIGHT_STAGE_BYTES + left_panel() * FV_PANEL_BYTES,
                                               band, step);
        } else {
            const uint4 v = *decoded_square(decoded, 4 * left_panel() + band, step);
            a[0] = v.x, a[1] = v.y, a[2] = v.z, a[3] = v.w;
        }
        multiply_band(d, x->left[1 - step % 2], x->right[band], band);
        load_square<false, RIGHT_TRANSPOSED>(x->right[band], slot + right_panel() * FV_PANEL_BYTES, band,
                                             step);
    }
}

/* Once a stage has landed, the one before it is in registers, and its slot takes the next copy. */
template <int BITS, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED>
FV_DEVICE void multiply_tile(const fv_product &p, const fv_tile &tile, int slots, warp_sums &d) {
    const int depth = tile.depth, stages = fv_stage_count(depth);
    const bool busy = depth > 0 && right_panel() * FV_TILE_ROWS < tile.right_rows;
    feed f = start_feed<BITS, LEFT_TRANSPOSED, RIGHT_TRANSPOSED>(p, tile);
    const fv_decoder decoder =
        fv_decoder_of<BITS>(p.left.data.dtype, p.left.scales.dtype, f.left_layout, fv_lane());
    char *const ring = fv_shared_memory(), *const decoded = ring + slots * slot_bytes(BITS), *spent = ring;
    fv_codes<BITS> codes = {};
    operands x = {};
#pragma unroll 1
    for (int stage = (BITS == 16) - slots; stage < stages; stage++) {
        char *const slot = spent + slot_bytes(BITS) == decoded ? ring : spent + slot_bytes(BITS);
        const auto two_steps = [&](int first, auto chore) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                if (busy && stage >= 0)
                    advance<BITS, LEFT_TRANSPOSED, RIGHT_TRANSPOSED>(d, &x, slot, decoded, first + i);
                if ((int)threadIdx.x / FV_WARPGROUP == i) chore();
            }
        };
        if (slots == 2) fv_copy_wait<0>();
        fv_copy_wait<MOST_SLOTS - 2>();
        __syncthreads();
        two_steps(0, [&] {
            fill_slot<BITS>(&f, spent, stage + slots - 1, stages);
            if constexpr (BITS < 16) decode_half(decoder, codes, 1, decoded);
        });
        if (BITS < 16) __syncthreads();
        two_steps(2, [&] {
            if constexpr (BITS < 16) {
                if ((uint32_t)(stage + 1) >= (uint32_t)stages) return;
                const char *left = slot + FV_RIGHT_STAGE_BYTES;
                codes = fv_read_codes<BITS>(decoder, left, left + fv_left_data_bytes(BITS),
                                            (int)threadIdx.x / 32, stage + 1, depth);
                decode_half(decoder, codes, 0, decoded);
            }
        });
        spent = slot;
    }
#pragma unroll
    for (int band = 0; band < 4; band++) multiply_band(d, x.left[1], x.right[band], band);
}

template <int BITS, bool RIGHT_TRANSPOSED>
FV_DEVICE void multiply_either_left(const fv_product &p, const fv_tile &tile, int slots, warp_sums &d) {
    if constexpr (BITS > 4)
        if (p.left_layout.transposed) return multiply_tile<BITS, true, RIGHT_TRANSPOSED>(p, tile, slots, d);
    multiply_tile<BITS, false, RIGHT_TRANSPOSED>(p, tile, slots, d);
}

FV_DEVICE void multiply(const fv_product &p, const fv_tile &tile, int slots, warp_sums &d) {
    if (p.left_layout.bits == 4) return multiply_either_left<4, false>(p, tile, slots, d);
    if (p.left_layout.bits == 8) return multiply_either_left<8, false>(p, tile, slots, d);
    if (p.right_layout.transposed) return multiply_either_left<16, true>(p, tile, slots, d);
    multiply_either_left<16, false>(p, tile, slots, d);
}
