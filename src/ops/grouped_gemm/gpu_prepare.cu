/* The kernel that runs before each window's product. Block 0 lists the spans. The next ones zero the rows
 * past the last end, and the rest expand the right operand. None waits for another: each reads the ends. */
#include "gpu/ptx/cluster.cuh"
#include "ops/grouped_gemm/gpu_expand.cuh"

enum {
    THREADS = 256,
    STAGES = 4, /* that a block expands: 128 bytes of each FP4 row */
    SIZE_CLASSES = 128
};

struct prepare_params {
    fv_product product;
    int32_t clearers;
};

FV_DEVICE fv_span next_experts(const fv_product &p, int first, int32_t *end) {
    return fv_next_experts(p.ends, p.tokens, p.token_step, first, end);
}

/* The span that holds a token. Past the last end, it is empty and begins at that end. */
FV_DEVICE fv_span span_of_token(const fv_product &p, int32_t token) {
    int32_t end = 0;
    for (int first = 0; first < p.experts; first += 32) {
        const fv_span span = next_experts(p, first, &end);
        if (token >= end) continue;
        const int lane = __ffs((int)__ballot_sync(~0u, token < span.begin + span.count)) - 1;
        return {first + lane, __shfl_sync(~0u, span.begin, lane), __shfl_sync(~0u, span.count, lane)};
    }
    return {p.experts, end, 0};
}

/* Tile `index` of an expert, whose first is number `first`. Its tokens are shared evenly among its tiles, in
 * whole panels, since a narrow tile waits for its weights. */
FV_DEVICE fv_span tile_of(fv_span expert, int first, uint32_t index) {
    const uint32_t tiles = fv_parts_of(expert.count, FV_RIGHT_ROWS);
    const fv_even_parts panels = fv_share_out(fv_parts_of(expert.count, FV_TILE_ROWS), tiles);
    const fv_even_parts bands = fv_share_out(tiles, fv_parts_of(tiles, FV_TALLEST_BAND));
    const int skipped = FV_TILE_ROWS * fv_start_of_part(panels, index),
              end = min(FV_TILE_ROWS * fv_start_of_part(panels, index + 1), expert.count);
    const uint32_t band = index < bands.larger * (bands.each + 1) ? index / (bands.each + 1)
                                                                  : (index - bands.larger) / bands.each;
    return {expert.expert, expert.begin + skipped, end - skipped, first + fv_start_of_part(bands, band),
            (int32_t)fv_size_of_part(bands, band)};
}

/* For the whole block. A thread takes a tile, and asks the lane that has its expert. */
FV_DEVICE void list_token_tiles(const fv_product &p) {
    int32_t end = 0, total = 0;
    for (int first = 0; first < p.experts; first += 32) {
        const fv_span span = next_experts(p, first, &end);
        const int32_t begin = max(span.begin, p.first),
                      count = max(min(span.begin + span.count, p.first + p.count) - begin, 0);
        const int32_t listed = total,
                      place = fv_take_places((int32_t)fv_parts_of(count, FV_RIGHT_ROWS), &total);
        for (int32_t tile = listed + (int)threadIdx.x; tile - fv_lane() < total; tile += THREADS) {
            int lane = 0;
#pragma unroll
            for (int step = 16; step; step /= 2)
                lane += __shfl_sync(~0u, place, lane + step) <= tile ? step : 0;
            const fv_span own = {first + lane, __shfl_sync(~0u, begin, lane), __shfl_sync(~0u, count, lane)};
            const int32_t own_place = __shfl_sync(~0u, place, lane);
            if (tile < total) p.spans[tile] = tile_of(own, own_place, (uint32_t)(tile - own_place));
        }
    }
    if (threadIdx.x == 0) *p.queue = {total, 0, end};
}

/* Four classes to each power of two, the largest counts first. */
FV_DEVICE int size_class(int32_t count) {
    return SIZE_CLASSES - 1 - ((__float_as_int((float)max(count, 1)) >> 21) - 4 * 127);
}

/* Long tiles go first, so that the short ones can fill the gaps at the end. */
FV_DEVICE void list_experts_by_size(const fv_product &p) {
    int32_t *places = (int32_t *)fv_shared_memory(), end = 0, total = 0;
    for (int i = fv_lane(); i < SIZE_CLASSES; i += 32) places[i] = 0;
#pragma unroll 1
    for (int placing = 0; placing < 2; placing++) {
        for (int i = fv_lane(); placing && i < SIZE_CLASSES; i += 32)
            places[i] = fv_take_places(places[i], &total);
        __syncwarp();
        end = 0;
        for (int first = 0; first < p.experts; first += 32) {
            const fv_span span = next_experts(p, first, &end);
            const bool wanted = span.count || (span.expert < p.experts && !p.results.accumulate);
            const int32_t place = wanted ? atomicAdd(&places[size_class(span.count)], 1) : 0;
            if (wanted && placing) p.spans[place] = {span.expert, span.count ? span.begin : 0, span.count};
        }
        __syncwarp();
    }
    if (fv_lane() == 0) *p.queue = {total, 0, end};
}

FV_DEVICE void clear_unwritten(const fv_product &p, int block, int blocks) {
    int32_t end = 0;
    for (int first = 0; first < p.experts; first += 32) next_experts(p, first, &end);
    fv_clear_rows_from(p.results, end, block * THREADS + (int)threadIdx.x, blocks * THREADS);
}

/* A stage's place in its expert's matrix. */
struct stage_place {
    int index, depth;
};

FV_RULE int row_groups(const fv_product *p) { return (int)fv_ceil_div(p->count, FV_LEFT_ROWS); }
FV_RULE int stage_groups(const fv_product *p) { return (int)fv_ceil_div(fv_stage_count(p->depth), STAGES); }

struct expansion {
    char staging[THREADS / 32][FV_BAND_BYTES];
    stage_place places[STAGES];
    char padding[FV_PANEL_ROW_BYTES - STAGES * sizeof(stage_place)];
    char stages[1];
};

/* Neighbouring blocks read neighbouring memory. Tokens past the last end are left out. */
template <int BITS>
FV_DEVICE void expand(const fv_product &p, int block) {
    expansion *shared = (expansion *)fv_shared_memory();
    const fv_layout &layout = p.packed_layout;
    const int rows = row_groups(&p), groups = stage_groups(&p), stage_bytes = fv_left_stage_bytes(BITS),
              thread = (int)threadIdx.x;
    const int row = FV_LEFT_ROWS * (layout.transposed ? block % rows : block / groups);
    const int first = STAGES * (layout.transposed ? block / rows : block % groups);
    fv_span span = p.wgrad ? fv_span{} : span_of_token(p, p.first + row);
    if (!p.wgrad && !span.count) return;

    int count = 0;
#pragma unroll 1
    for (; count < STAGES && first + count < fv_stage_count(p.depth); count++) {
        stage_place place = {first + count, p.depth};
        if (p.wgrad) {
            const int32_t token = place.index * FV_STAGE_DEPTH;
            if (token >= span.begin + span.count) span = span_of_token(p, token);
            if (!span.count) break;
            place = {place.index - span.begin / FV_STAGE_DEPTH, span.count};
        }
        const fv_matrix m = fv_right_matrix(p, span);
        char *stage = shared->stages + count * stage_bytes;
        const fv_cut cut = {p.first + row, p.first + p.count, place.depth};
        fv_cursor cursor = fv_start_cursor<BITS>(fv_slab_of(m, layout), layout, cut, thread);
        fv_skip_stages<BITS>(&cursor, layout, place.index);
        fv_copy_stage<THREADS, BITS, FV_LEFT_ROWS>(stage, &cursor, layout, thread);
        if (thread < FV_LEFT_ROWS)
            fv_copy_scales<BITS>(stage + fv_left_data_bytes(BITS),
                                 fv_row_scales(m.scales, layout, cut, thread), layout, place.index, thread);
        if (thread == 0) shared->places[count] = place;
    }
    fv_copy_commit();
    fv_copy_wait<0>();
    __syncthreads();

    const fv_decoder decoder =
        fv_decoder_of<BITS>(p.right.data.dtype, p.right.scales.dtype, layout, fv_lane());
    const int band = thread / 32, top = row + FV_BAND_ROWS * band;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        const char *stage = shared->stages + i * stage_bytes;
        const stage_place place = shared->places[i];
        const fv_codes<BITS> codes = fv_read_codes<BITS>(decoder, stage, stage + fv_left_data_bytes(BITS),
                                                         band, place.index, place.depth);
        fv_expand_band<false>(decoder, codes, p.count - top, shared->staging[band],
                              fv_expanded_at(p, first + i, p.first + top));
    }
}

FV_KERNEL(THREADS, 4) grouped_prepare(FV_PARAMS(prepare_params) params) {
    const fv_product &p = params.product;
    const int block = (int)blockIdx.x - 1;
    fv_admit_next_kernel();
    if (block >= params.clearers && p.packed_layout.bits == 4)
        expand<4>(p, block - params.clearers);
    else if (block >= params.clearers)
        expand<8>(p, block - params.clearers);
    else if (block >= 0)
        clear_unwritten(p, block, params.clearers);
    else if (!p.wgrad)
        list_token_tiles(p);
    else if (threadIdx.x < 32)
        list_experts_by_size(p);
}

fv_status fv_prepare_window(const fv_product &p, const fv_call *call) {
    const bool expands = fv_is_packed(&p) && !p.expands_beside, clears = fv_clears(&p) && !p.clears_beside;
    const prepare_params params = {p, clears ? call->device.processors : 0};
    const int64_t expanders = expands ? (int64_t)row_groups(&p) * stage_groups(&p) : 0;
    const size_t shared = expands
                              ? sizeof(expansion) + STAGES * (size_t)fv_left_stage_bytes(p.packed_layout.bits)
                              : SIZE_CLASSES * sizeof(int32_t);
    return fv_launch(grouped_prepare, 1 + params.clearers + expanders, THREADS, shared, call, params);
}
