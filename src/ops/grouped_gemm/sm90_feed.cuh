/* The warps that load a tile's stages. */
#pragma once

#include "ops/grouped_gemm/sm90_pieces.cuh"

/* How many of a tile's stages come by tensor map. Each of a row's copies must start on a 16-byte boundary,
 * and only the maps of transposed operands can stop at an expert's last token. They pad the stage at its
 * start, so the two operands must both be such. */
FV_DEVICE int mapped_stages(const sm90_params &p, const fv_tile &tile, bool mapped, const fv_layout &layout) {
    if (!mapped || (!layout.transposed && !has_aligned_rows(tile.begin, p.product.ragged ? tile.depth : 0)))
        return 0;
    return p.only_mapped || !p.product.wgrad ? fv_stage_count(tile.depth) : tile.depth / FV_STAGE_DEPTH;
}

/* Whose maps a tile uses. A rehearsal comes before any are acquired, and copies nothing. */
FV_DEVICE int mapped_expert(const fv_tile &tile) { return fv_uniform(tile.span < 0 ? -1 : tile.expert); }

/* The lines of a box of the left operand. Gates and ups that lie apart come a run at a time. */
FV_RULE int left_box_rows(const fv_product *p) {
    return p->left_layout.transposed ? (int)FV_TILE_ROWS
           : p->left_layout.ups      ? (int)FV_GLU_RUN
                                     : (int)FV_LEFT_ROWS;
}

/* One tensor copy of each of a tile's first stages, to `offset` in the stage. */
struct box {
    fv_stack_place at, step;
    int offset, stages;
};

FV_DEVICE void advance(box *b) {
    b->at = {b->at.matrix + b->step.matrix, b->at.row + b->step.row, b->at.byte + b->step.byte};
}

/* In a weight gradient, a transposed operand's map has a matrix of 64 tokens starting at each token. */
template <int BITS>
FV_DEVICE box box_at(const fv_product &p, const fv_layout &layout, const fv_tile &tile, int matrix, int row) {
    if (!fv_crosses_rows<BITS>(layout))
        return {{matrix, row, tile.begin / 8 * BITS}, {0, 0, FV_STAGE_DEPTH / 8 * BITS}};
    if (p.wgrad) return {{tile.begin, 0, BITS / 8 * row}, {FV_STAGE_DEPTH, 0, 0}};
    return {{matrix, 0, BITS / 8 * row}, {0, FV_STAGE_DEPTH, 0}};
}

template <int BITS>
FV_DEVICE box left_box(const fv_product &q, const fv_tile &tile, int index, int stages) {
    const int line =
        index * (fv_crosses_rows<BITS>(q.left_layout) ? 8 * FV_PANEL_ROW_BYTES / BITS : left_box_rows(&q));
    box b = box_at<BITS>(q, q.left_layout, tile, q.wgrad ? 0 : matrix_of(&q, LEFT_MAP, tile.expert),
                         fv_stored_row(tile.left_row + line, q.left_layout.ups));
    b.offset = line * (FV_STAGE_DEPTH / 8 * BITS), b.stages = line < FV_LEFT_ROWS ? stages : 0;
    return b;
}

/* This block fetches every other panel, for both. A tile of no depth gets zeros from past the expanded
 * rows. */
template <int BITS>
FV_DEVICE box right_box(const fv_product &q, const fv_tile &tile, int index, int stages) {
    const int line = (CLUSTER * index + cluster_rank()) * FV_TILE_ROWS, row = tile.right_row + line;
    box b = BITS < 16
                ? box{{tile.begin / FV_STAGE_DEPTH, tile.depth > 0 ? row - q.first : q.count, 0}, {1, 0, 0}}
                : box_at<16>(q, q.right_layout, tile, 0, row);
    b.offset = line * FV_PANEL_ROW_BYTES, b.stages = line < tile_width<BITS>(q, tile) ? stages : 0;
    return b;
}

/* The lanes of warp 8 that have boxes of the right operand. The next ones have those of a bfloat16 left
 * one. */
enum { RIGHT_LANES = FV_RIGHT_ROWS / FV_TILE_ROWS / CLUSTER };

/* The stage at which the lane asks for the next tile, if it is the one to. The first is asked for at once. */
FV_DEVICE int plan_draw(control *c, const fv_tile &tile, int stages) {
    if (fv_lane() != 0 || cluster_rank() != 0 || tile.span < 0) return -1;
    if (stages > DRAW_AHEAD_STAGES) return stages - DRAW_AHEAD_STAGES;
    fv_arrive(&c->wanted);
    return -1;
}

FV_DEVICE void fetch_bfloat16_tile(const sm90_params &p, const fv_tile &tile, ring_place *at) {
    const fv_product &q = p.product;
    shared_layout<16> *s = shared<16>();
    const int lane = fv_lane(), stages = fv_stage_count(tile.depth), draw = plan_draw(&s->c, tile, stages);
    const int right_bytes = tile_width<16>(q, tile) * FV_PANEL_ROW_BYTES;
    const int lefts = mapped_stages(p, tile, p.left_mapped, q.left_layout);
    const int rights = mapped_stages(p, tile, p.right_mapped, q.right_layout);
    const int padding = q.wgrad ? stages * FV_STAGE_DEPTH - tile.depth : 0;
    const uint64_t policy = fv_cache_policy(tile.left_once);
    const fv_tensor_map *left_map = map_of(q, LEFT_MAP, mapped_expert(tile), &p.left_map),
                        *right_map = map_of(q, RIGHT_MAP, mapped_expert(tile), &p.right_map);
    box b = lane < RIGHT_LANES ? right_box<16>(q, tile, lane, rights)
                               : left_box<16>(q, tile, lane - RIGHT_LANES, lefts);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, advance(at), advance(&b)) {
        const uint32_t barrier = fv_shared_address(&s->c.fetched[at->slot]);
        if (stage == draw) fv_arrive(&s->c.wanted);
        if (stage == stages - 1) b.at.row -= padding;
        await(&s->c.empty[at->slot], at->parity ^ 1);
        __syncwarp();
        if (lane == 0)
            fv_mbarrier_arrive_expect(barrier, (stage < lefts ? fv_left_stage_bytes(16) : 0) +
                                                   (stage < rights ? right_bytes : 0));
        if (stage < b.stages && lane < RIGHT_LANES)
            fv_stack_multicast(CLUSTER, fv_shared_address(s->rights[at->slot]) + b.offset, right_map, b.at,
                               barrier);
        if (stage < b.stages && lane >= RIGHT_LANES)
            fv_stack_load(fv_shared_address(s->lefts[at->slot]) + b.offset, left_map, b.at, barrier, policy);
    }
}

/* Beside warps that decode, one that loads gets an instruction in ten clocks, and every one delays the
 * products. So here and in fetch_packed_tile one lane makes all the copies, from values that the whole warp
 * shares. */
template <int BITS>
FV_DEVICE void fetch_expanded_tile(const sm90_params &p, const fv_tile &tile, ring_place *at) {
    shared_layout<BITS> *s = shared<BITS>();
    const int stages = fv_stage_count(fv_uniform(tile.depth)), draw = plan_draw(&s->c, tile, stages);
    const int width = fv_uniform(tile_width<BITS>(p.product, tile));
    const box b = right_box<BITS>(p.product, tile, 0, stages);
    const int first = fv_uniform(b.at.matrix), row = fv_uniform(b.at.row),
              line = cluster_rank() * FV_TILE_ROWS;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, advance(at)) {
        const uint32_t barrier = fv_shared_address(&s->c.fetched[at->slot]);
        if (stage == draw) fv_arrive(&s->c.wanted);
        await(&s->c.empty[at->slot], at->parity ^ 1);
        if (!fv_elect()) continue;
        fv_mbarrier_arrive_expect(barrier, width * FV_PANEL_ROW_BYTES);
#pragma unroll
        for (int down = 0; down < FV_RIGHT_ROWS; down += CLUSTER * FV_TILE_ROWS)
            if (line + down < width)
                fv_stack_multicast(
                    CLUSTER, fv_shared_address(s->rights[at->slot]) + b.offset + down * FV_PANEL_ROW_BYTES,
                    &p.right_map, {first + stage, row + down, 0}, barrier);
    }
}

template <int BITS, bool PLAIN>
FV_DEVICE void fetch_tiles(const sm90_params &p) {
    ring_place at = {0, 0};
    for (uint32_t number = 0;; number++) {
        const fv_tile &tile = await_tile(&shared<BITS>()->c, number);
        if (tile.depth < 0) return;
        if constexpr (BITS == 16)
            fetch_bfloat16_tile(p, tile, &at);
        else
            fetch_expanded_tile<BITS>(p, tile, &at);
        if (!PLAIN && p.in_pieces) fetch_pieces<BITS>(p, tile, &at);
    }
}

FV_DEVICE void announce_copies(const uint64_t *barrier, bool asynchronous) {
    if (asynchronous) return fv_copy_arrive(fv_shared_address(barrier));
    fv_pipe_drain();
    fv_fence_async_shared();
    fv_arrive(barrier);
}

/* Whether a map describes a tile's codes, and each stage's scales are a whole tile of the blocked layout, or
 * one for the gates and one for the ups. */
FV_DEVICE bool is_fetched(const sm90_params &p, const fv_tile &tile) {
    return p.left_mapped && tile.depth > 0 && (uintptr_t)tile.scales % 16 == 0 &&
           p.product.left_layout.ups % FV_TILE_ROWS == 0;
}

/* APART: the gates and the ups are. */
template <int BITS, bool APART>
FV_DEVICE void fetch_packed_tile(const sm90_params &p, const fv_tile &tile, ring_place *at) {
    constexpr int HALVES = APART ? 2 : 1, BOXES = HALVES * HALVES;
    const fv_product &q = p.product;
    const fv_layout &layout = q.left_layout;
    shared_layout<BITS> *s = shared<BITS>();
    const int stages = fv_stage_count(fv_uniform(tile.depth));
    const fv_tensor_map *left_map = map_of(q, LEFT_MAP, mapped_expert(tile), &p.left_map);
    box b = left_box<BITS>(q, tile, 0, stages);
    b.at = {fv_uniform(b.at.matrix), fv_uniform(b.at.row), fv_uniform(b.at.byte)};
    /* A tile past the last row may have any scales. */
    const fv_cut cut = {tile.left_row < layout.rows ? tile.left_row : 0, layout.rows, tile.depth};
    const uint8_t *scales[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        scales[half] = fv_row_scales(tile.scales, layout, cut, half * FV_GLU_RUN) -
                       (APART ? fv_scale_word(cut.first_row / 2 + half * layout.ups) : 0);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, advance(at), advance(&b)) {
        const uint32_t barrier = fv_shared_address(&s->c.copied[at->slot]);
        await(&s->c.empty[at->slot], at->parity ^ 1);
        if (fv_elect()) {
            fv_mbarrier_arrive_expect(barrier, fv_left_data_bytes(BITS) + HALVES * FV_SCALE_TILE_BYTES);
#pragma unroll
            for (int i = 0; i < BOXES; i++)
                fv_stack_load(
                    fv_shared_address(s->lefts[at->slot]) + i * (fv_left_data_bytes(BITS) / BOXES), left_map,
                    {b.at.matrix, b.at.row + i / 2 * FV_GLU_RUN + i % 2 * layout.ups, b.at.byte}, barrier);
#pragma unroll
            for (int half = 0; half < HALVES; half++)
                fv_bulk_load(fv_shared_address(scale_tile<BITS>(APART, half * FV_GLU_RUN)) +
                                 at->slot * FV_SCALE_TILE_BYTES,
                             scales[half] + fv_scale_distance<BITS>(layout, stage), FV_SCALE_TILE_BYTES,
                             barrier);
        }
        fv_mbarrier_arrive(barrier);
    }
}

/* Any other tile, by cp.async, with which this warp cannot keep up with the products. Each of its first lanes
 * has a box of the codes, if they are mapped. Lane 0 has the scales, if they are one tile of the blocked
 * layout. */
template <int BITS>
FV_DEVICE void copy_packed_tile(const sm90_params &p, const fv_tile &tile, ring_place *at) {
    const fv_product &q = p.product;
    const fv_layout &layout = q.left_layout;
    const fv_cut cut = fv_left_cut(q, tile);
    shared_layout<BITS> *s = shared<BITS>();
    const int lane = fv_lane(), stages = fv_stage_count(tile.depth);
    const bool mapped = p.left_mapped && tile.depth > 0;
    const fv_tensor_map *left_map = map_of(q, LEFT_MAP, mapped_expert(tile), &p.left_map);
    box b = left_box<BITS>(q, tile, lane, mapped ? stages : 0);
    fv_cursor cursor = fv_start_cursor<BITS>(tile.left, layout, cut, lane);
    const uint8_t *scales[FV_LEFT_ROWS / 32];
#pragma unroll
    for (int i = 0; i < FV_LEFT_ROWS / 32; i++)
        scales[i] = fv_row_scales(tile.scales, layout, cut, 32 * i + lane);
    const bool tiled = !layout.ups && fv_uniform(scales[0] && (uintptr_t)scales[0] % 16 == 0);
    const uint32_t bytes = mapped * fv_left_data_bytes(BITS) + tiled * FV_SCALE_TILE_BYTES;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, advance(at), advance(&b)) {
        const uint32_t barrier = fv_shared_address(&s->c.copied[at->slot]);
        await(&s->c.empty[at->slot], at->parity ^ 1);
        if (lane == 0) fv_mbarrier_arrive_expect(barrier, bytes);
        if (stage < b.stages)
            fv_stack_load(fv_shared_address(s->lefts[at->slot]) + b.offset, left_map, b.at, barrier);
        if (tiled && lane == 0)
            fv_bulk_load(fv_shared_address(s->scales[at->slot]),
                         scales[0] + fv_scale_distance<BITS>(layout, stage), FV_SCALE_TILE_BYTES, barrier);
        if (!mapped) fv_copy_stage<32, BITS, FV_LEFT_ROWS>(s->lefts[at->slot], &cursor, layout, lane);
#pragma unroll
        for (int i = 0; !tiled && i < FV_LEFT_ROWS / 32; i++)
            fv_copy_scales<BITS>(scale_tile<BITS>(layout.ups, 32 * i) + at->slot * FV_SCALE_TILE_BYTES,
                                 scales[i], layout, stage,
                                 fv_stored_row(tile.left_row + 32 * i + lane, layout.ups));
        announce_copies(&s->c.copied[at->slot], mapped || cursor.whole);
    }
}

FV_DEVICE void copy_bfloat16_tile(const sm90_params &p, const fv_tile &tile, ring_place *at) {
    const fv_product &q = p.product;
    shared_layout<16> *s = shared<16>();
    const int lane = fv_lane(), stages = fv_stage_count(tile.depth);
    const int lefts = mapped_stages(p, tile, p.left_mapped, q.left_layout),
              rights = mapped_stages(p, tile, p.right_mapped, q.right_layout);
    fv_cursor left = fv_start_cursor<16>(tile.left, q.left_layout, fv_left_cut(q, tile), lane);
    fv_cursor right = fv_start_cursor<16>(tile.right, q.right_layout, fv_right_cut(q, tile), lane);
    fv_skip_stages<16>(&left, q.left_layout, lefts);
    fv_skip_stages<16>(&right, q.right_layout, rights);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, advance(at)) {
        await(&s->c.empty[at->slot], at->parity ^ 1);
        if (stage >= lefts)
            fv_copy_stage<32, 16, FV_LEFT_ROWS>(s->lefts[at->slot], &left, q.left_layout, lane);
        if (stage >= rights)
            fv_copy_stage<32, 16, FV_RIGHT_ROWS>(s->rights[at->slot], &right, q.right_layout, lane);
        announce_copies(&s->c.copied[at->slot],
                        (stage < lefts || left.whole) && (stage < rights || right.whole));
    }
}

template <int BITS, bool PLAIN>
FV_DEVICE void copy_tiles(const sm90_params &p) {
    ring_place at = {0, 0};
    for (uint32_t number = 0; !p.only_mapped; number++) {
        const fv_tile &tile = await_tile(&shared<BITS>()->c, number);
        if (tile.depth < 0) return fv_pipe_drain();
        if constexpr (BITS == 16)
            copy_bfloat16_tile(p, tile, &at);
        else if (!fv_uniform(is_fetched(p, tile)))
            copy_packed_tile<BITS>(p, tile, &at);
        else if (p.product.left_layout.ups)
            fetch_packed_tile<BITS, true>(p, tile, &at);
        else
            fetch_packed_tile<BITS, false>(p, tile, &at);
        if (!PLAIN && p.in_pieces) pass_pieces<BITS>(tile, &at);
    }
}
