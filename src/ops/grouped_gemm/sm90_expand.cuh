/* Expands a packed right operand beside the product, before a block takes up its other jobs.
 *
 * The whole chip would wait for memory to do that, but a few multiprocessors do not. So every warp helps with
 * the spans of the first round of tiles, and the first few clusters go on with the rest while the others
 * multiply. A warp draws pieces, of a band of rows and some stages, in the order in which tiles will want
 * them, and counts each in its span. It waits for no other warp, so every wait for a span ends. */
#pragma once

#include "ops/grouped_gemm/gpu_expand.cuh"
#include "ops/grouped_gemm/sm90.cuh"

/* The early pieces are short, so that every warp has one. */
enum { PIECE_SLOTS = 10, EARLY_PIECE_SHIFT = 3, LATE_PIECE_SHIFT = 5 };

template <int BITS>
struct expander {
    char staging[FV_BAND_BYTES];
    struct {
        char codes[FV_BAND_ROWS * FV_STAGE_DEPTH / 8 * BITS];
        char scales[FV_SCALE_TILE_BYTES / 2];
    } slots[PIECE_SLOTS];
};

/* What a span has of the right operand. */
FV_DEVICE fv_cut cut_of(const fv_product &q, const fv_span &span) {
    if (q.wgrad) return {q.first, q.first + q.count, span.count};
    return {span.begin, span.begin + span.count, q.depth};
}

FV_DEVICE int band_count(fv_cut cut) {
    return (int)((uint32_t)(cut.end_row - cut.first_row + FV_BAND_ROWS - 1) / FV_BAND_ROWS);
}

/* Of 2^shift stages each. */
FV_DEVICE int pieces_along(fv_cut cut, int shift) {
    return cut.depth ? ((fv_stage_count(cut.depth) - 1) >> shift) + 1 : 0;
}

/* With E4M3_SCALES known, the decoder has no choices to make. */
template <int BITS, bool E4M3_SCALES>
FV_DEVICE void expand_piece(const fv_product &q, fv_span *counted, int piece, int shift) {
    const fv_span span = *counted;
    expander<BITS> *s = (expander<BITS> *)fv_shared_memory() + threadIdx.x / 32;
    fv_layout layout = q.packed_layout;
    layout.transposed = false, layout.ups = 0;
    fv_decoder decoder = fv_decoder_of<BITS>(q.right.data.dtype, q.right.scales.dtype, layout, fv_lane());
    decoder.e4m3_scales = E4M3_SCALES;
    fv_cut cut = cut_of(q, span);
    const int lane = fv_lane(), along = pieces_along(cut, shift), first = piece % along << shift;
    const int end = min(first + (1 << shift), fv_stage_count(cut.depth));
    cut.first_row += piece / along * FV_BAND_ROWS;
    const fv_matrix m = fv_right_matrix(q, span);
    const uint8_t *scales = fv_row_scales(m.scales, layout, cut, lane % FV_BAND_ROWS);
    fv_cursor cursor = fv_start_cursor<BITS>(fv_slab_of(m, layout), layout, cut, lane);
    fv_skip_stages<BITS>(&cursor, layout, first);
    char *to = fv_expanded_at(q, (q.wgrad ? span.begin / FV_STAGE_DEPTH : 0) + first, cut.first_row);

    const auto fetch = [&](int stage, int slot) {
        if (stage < end) {
            fv_copy_stage<32, BITS, FV_BAND_ROWS>(s->slots[slot].codes, &cursor, layout, lane);
            if (lane < FV_BAND_ROWS) fv_copy_scales<BITS>(s->slots[slot].scales, scales, layout, stage, lane);
        }
        fv_copy_commit();
    };
#pragma unroll 1
    for (int slot = 0; slot < PIECE_SLOTS; slot++) fetch(first + slot, slot);
#pragma unroll 1
    for (int stage = first, slot = 0; stage < end; stage++, to += q.right_layout.advance) {
        fv_copy_wait<PIECE_SLOTS - 1>();
        __syncwarp();
        const fv_codes<BITS> codes =
            fv_read_codes<BITS>(decoder, s->slots[slot].codes, s->slots[slot].scales, 0, stage, cut.depth);
        fv_expand_band<true>(decoder, codes, cut.end_row - cut.first_row, s->staging, to);
        fetch(stage + PIECE_SLOTS, slot);
        if (++slot == PIECE_SLOTS) slot = 0;
    }
    if (lane == 0) fv_signal(&counted->expanded, end - first);
}

/* Draws the pieces of the spans whose turns are from `turn` to `end`. */
template <int BITS>
FV_DEVICE void expand_spans(const fv_product &q, const fv_list &list, int turn, int end, int shift,
                            int32_t *drawn) {
    end = min(end, list.count);
    if (turn >= end) return;
    for (int before = 0;;) {
        const int ticket = fv_uniform(fv_lane() == 0 ? atomicAdd(drawn, 1) : 0);
        /* Each lane looks at a span. */
        for (int lane = 32; lane == 32; turn += lane) {
            if (turn >= end) return;
            const fv_cut cut = cut_of(
                q, list.spans[fv_place_of_turn(list.shallow, min(turn + fv_lane(), end - 1), list.count)]);
            const int count = turn + fv_lane() < end ? band_count(cut) * pieces_along(cut, shift) : 0;
            const int place = fv_take_places(count, &before);
            lane = __popc(__ballot_sync(~0u, place + count <= ticket));
            if (lane < 32) before = __shfl_sync(~0u, place, lane);
        }
        fv_span *span = &list.spans[fv_place_of_turn(list.shallow, turn, list.count)];
        if (BITS == 4 && q.right.scales.dtype == FV_FLOAT8_E4M3)
            expand_piece<BITS, BITS == 4>(q, span, ticket - before, shift);
        else
            expand_piece<BITS, false>(q, span, ticket - before, shift);
    }
}

template <int BITS>
FV_DEVICE void expand_beside(const sm90_params &p) {
    static_assert(THREADS / 32 * sizeof(expander<BITS>) <= offsetof(shared_layout<BITS>, c),
                  "the barriers would be overwritten");
    const fv_product &q = p.product;
    fv_await_previous_kernel();
    const fv_list list = fv_list_of(q);
#pragma unroll 1
    for (int late = 0; late <= stays_to_expand(p); late++)
        expand_spans<BITS>(q, list, late ? p.early_spans : 0, late ? INT32_MAX : p.early_spans,
                           late ? LATE_PIECE_SHIFT : EARLY_PIECE_SHIFT, &q.queue->pieces[late]);
}

/* For a whole warp. */
FV_DEVICE void await_expansion(const fv_product &q, const fv_span &span) {
    const fv_cut cut = cut_of(q, span);
    const int stages = band_count(cut) * fv_stage_count(cut.depth);
    while (__any_sync(~0u, fv_signals(&span.expanded) < stages)) __nanosleep(100);
    fv_fence_async_global();
}
