/* Results that leave through the ring, in pieces of 64 right rows: those of a GLU or its backward in
 * bfloat16, and a weight gradient in float32. No warp that multiplies touches global memory for them.
 *
 * A piece takes a slot, as if it were one more stage of its tile. The backward's input arrives there by
 * tensor map, the warpgroups write their results there (sm90_finish.cuh), and these leave by tensor map.
 *
 *                       the right stage's four panels                  each group's spare panel
 *     GLU               two of its input, and out                      sums that the group's warps swap
 *     its backward      two of the input for each group, then d_pre    out
 *     weight gradient   two of 32 columns for each group
 *
 * This file has the warps that load and store. */
#pragma once

#include "ops/grouped_gemm/gpu_finish.cuh"
#include "ops/grouped_gemm/sm90.cuh"

FV_DEVICE bool is_backward(const sm90_params &p) { return fv_present(&p.product.results.d_pre); }

/* Even a tile of no rows has one, so that the warp that stores cannot fall behind the ring of tiles. */
FV_DEVICE int piece_count(const fv_tile &tile) {
    return fv_uniform(max(tile.right_rows - 1, 0) / FV_TILE_ROWS + 1);
}

template <int BITS>
FV_DEVICE char *spare_panel(int slot, int group) {
    shared_layout<BITS> *s = shared<BITS>();
    if (BITS == 16 || group == 0) return s->lefts[slot] + (BITS == 16 ? group * FV_PANEL_BYTES : 0);
    return s->stagings[1] + slot * FV_PANEL_BYTES;
}

/* What the warp that stores fetches for a GLU's tile, and each warp's share of d_prob. */
struct token_notes {
    float factors[FV_RIGHT_ROWS]; /* of the sums: row_scale, and in the backward times prob */
    float probs[FV_RIGHT_ROWS], row_scales[FV_RIGHT_ROWS];
    float d_probs[8][FV_RIGHT_ROWS];
    float pre_scale;
};

static_assert(sizeof(token_notes) <= 2 * FV_PANEL_BYTES, "they would reach the ups' scales");

template <int BITS>
FV_DEVICE token_notes *notes() {
    return (token_notes *)shared<BITS>()->stagings[0];
}

/* What a copy needs of a tile, known to the compiler to be the same across the warp. */
struct tile_corner {
    int expert, left_row, right_row, right_rows;
};

FV_DEVICE tile_corner corner_of(const fv_tile &tile) {
    return {fv_uniform(tile.expert), fv_uniform(tile.left_row), fv_uniform(tile.right_row),
            fv_uniform(tile.right_rows)};
}

/* A piece's panel from `column` on, in the map of a result. */
FV_DEVICE fv_stack_place token_box(tile_corner t, int piece, int column) {
    return box_of_tokens(t.right_row + piece * FV_TILE_ROWS, t.right_row + t.right_rows, column);
}

/* The same for one `side` of the pair of panels that goes with out's panel at `column`. */
FV_DEVICE fv_stack_place side_box(const sm90_params &p, tile_corner t, int piece, int column, int side) {
    return token_box(
        t, piece, p.product.results.activation.interleaved ? 2 * column + side * FV_PANEL_COLUMNS : column);
}

template <int BITS>
FV_DEVICE void fetch_pieces(const sm90_params &p, const fv_tile &tile, ring_place *at) {
    shared_layout<BITS> *s = shared<BITS>();
    const tile_corner t = corner_of(tile);
    const int pieces = piece_count(tile);
#pragma unroll 1
    for (int piece = 0; piece < pieces; piece++, advance(at)) {
        const uint32_t barrier = fv_shared_address(&s->c.fetched[at->slot]);
        await(&s->c.empty[at->slot], at->parity ^ 1);
        if (!fv_elect()) continue;
        fv_mbarrier_arrive_expect(barrier, is_backward(p) ? FV_RIGHT_STAGE_BYTES : 0);
#pragma unroll
        for (int i = 0; i < 4 && is_backward(p); i++)
            fv_stack_load(fv_shared_address(s->rights[at->slot]) + i * FV_PANEL_BYTES, &p.pre_maps[i % 2],
                          {0, t.right_row + piece * FV_TILE_ROWS,
                           side_box(p, t, piece, t.left_row + i / 2 * FV_PANEL_COLUMNS, i % 2).byte},
                          barrier);
    }
}

/* The warp that copies has nothing for a piece, but keeps in step. */
template <int BITS>
FV_DEVICE void pass_pieces(const fv_tile &tile, ring_place *at) {
    control *c = &shared<BITS>()->c;
#pragma unroll 1
    for (int pieces = piece_count(tile); pieces > 0; pieces--, advance(at)) {
        await(&c->empty[at->slot], at->parity ^ 1);
        if (BITS < 16 && fv_lane() == 0) fv_arrive(&c->copied[at->slot]);
        fv_arrive(&c->copied[at->slot]);
    }
}

FV_DEVICE void take_notes(const sm90_params &p, tile_corner t, token_notes *n) {
    const fv_results &r = p.product.results;
    float row_scales[FV_RIGHT_ROWS / 32], probs[FV_RIGHT_ROWS / 32];
#pragma unroll
    for (int i = 0; i < FV_RIGHT_ROWS / 32; i++) {
        const int token = t.right_row + min(32 * i + fv_lane(), t.right_rows - 1);
        row_scales[i] = fv_load_float_or(&r.row_scale, token, 1.0f);
        probs[i] = fv_load_float_or(&r.prob, token, 1.0f);
    }
    if (fv_lane() == 0) n->pre_scale = fv_load_float_or(&r.pre_scale, t.expert, 1.0f);
#pragma unroll
    for (int i = 0, token = fv_lane(); i < FV_RIGHT_ROWS / 32; i++, token += 32) {
        n->factors[token] = is_backward(p) ? row_scales[i] * probs[i] : row_scales[i];
        n->probs[token] = probs[i], n->row_scales[token] = row_scales[i];
    }
}

/* Adds up the shares of each group's warps. */
FV_DEVICE void store_d_probs(const fv_product &q, tile_corner t, const token_notes *n) {
#pragma unroll 1
    for (int group = 0; group < 2; group++) {
        const int column = t.left_row + group * FV_PANEL_COLUMNS, columns = q.left_layout.rows - column;
        float *to = q.results.d_prob_parts + (int64_t)(column / FV_PANEL_COLUMNS) * q.tokens + t.right_row;
        const auto *shares = n->d_probs + 4 * group;
#pragma unroll 1
        for (int token = fv_lane(); token < t.right_rows && columns > 0; token += 32) {
            const float late = columns > FV_GLU_RUN ? shares[2][token] + shares[3][token] : 0.0f;
            to[token] = n->row_scales[token] * (shares[0][token] + shares[1][token] + late);
        }
    }
}

/* Brings what a tile adds to into L2. That only pays if the tile is shallow, and not by bulk copies, which
 * hold up the pieces. */
FV_DEVICE void prefetch_floats(const fv_product &q, const fv_tile &tile) {
    const fv_area area = fv_area_of(q, tile, 0, 0);
    const int shift = q.flipped ? 2 : 3; /* lines of 32 in a row */
#pragma unroll 1
    for (int line = fv_lane(); line < FV_LEFT_ROWS * FV_RIGHT_ROWS / 32; line += 32) {
        const int row = line >> shift, column = 32 * (line - (row << shift));
        if (row < area.rows && column < area.columns)
            fv_prefetch((const float *)tile.out + (area.row + row) * q.results.out.stride[1] + area.column +
                        column);
    }
}

/* For one lane. The panels of a row's neighbouring bytes follow each other. */
template <int BITS>
FV_DEVICE void store_piece(const sm90_params &p, tile_corner t, int piece, int slot) {
    const fv_results &r = p.product.results;
    const uint32_t panels = fv_shared_address(shared<BITS>()->rights[slot]);
    const uint64_t policy = fv_cache_policy(false);
    if (p.product.wgrad) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int left = t.left_row + i / 2 * FV_TILE_ROWS, right = t.right_row + piece * FV_TILE_ROWS;
            const fv_stack_place at = {matrix_of(&p.product, OUT_MAP, t.expert),
                                       p.product.flipped ? right : left,
                                       4 * (p.product.flipped ? left : right) + i % 2 * FV_PANEL_ROW_BYTES};
            fv_stack_store_floats(map_of(p.product, OUT_MAP, t.expert, &p.out_map), at,
                                  panels + i * FV_PANEL_BYTES, r.accumulate);
        }
    } else if (is_backward(p)) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            fv_stack_store(&p.d_pre_maps[i / 2],
                           side_box(p, t, piece, t.left_row + i % 2 * FV_PANEL_COLUMNS, i / 2),
                           panels + (i % 2 * 2 + i / 2) * FV_PANEL_BYTES, policy);
#pragma unroll
        for (int group = 0; group < 2 && fv_present(&r.out); group++)
            fv_stack_store(&p.out_map, token_box(t, piece, t.left_row + group * FV_PANEL_COLUMNS),
                           fv_shared_address(spare_panel<BITS>(slot, group)), policy);
    } else {
#pragma unroll
        for (int side = 0; side < 2 && fv_present(&r.pre); side++)
            fv_stack_store(&p.pre_maps[side], side_box(p, t, piece, t.left_row / 2, side),
                           panels + side * FV_PANEL_BYTES, policy);
        fv_stack_store(&p.out_map, token_box(t, piece, t.left_row / 2), panels + 2 * FV_PANEL_BYTES, policy);
    }
}

/* It frees each slot in warp 0's place, when the next piece is on its way. */
template <int BITS>
FV_DEVICE void store_pieces(const sm90_params &p) {
    control *c = &shared<BITS>()->c;
    uint32_t slot = 0, parities = 0;
    for (uint32_t number = 0;; number++) {
        const fv_tile &tile = await_tile(c, number);
        const int depth = fv_uniform(tile.depth), pieces = piece_count(tile);
        if (depth < 0) return;
        const tile_corner t = corner_of(tile);
        if (!p.product.wgrad) take_notes(p, t, notes<BITS>()), fv_arrive(&c->noted);
        if (p.product.results.accumulate && depth <= FV_SHALLOW_DEPTH) prefetch_floats(p.product, tile);
        slot += fv_stage_count(depth);
#pragma unroll 1
        for (int piece = 0; piece < pieces; piece++, slot++) {
            slot %= STAGES;
            await(&c->finished[slot], parities >> slot & 1);
            parities ^= 1 << slot;
            fv_fence_async_shared();
            if (t.right_rows > 0 && fv_elect()) store_piece<BITS>(p, t, piece, (int)slot);
            fv_bulk_commit();
            fv_bulk_wait_read<1>();
            __syncwarp();
            if (piece > 0) release<BITS>(c, (int)((slot + STAGES - 1) % STAGES), fv_lane());
        }
        fv_bulk_wait_read<0>();
        __syncwarp();
        release<BITS>(c, (int)((slot - 1) % STAGES), fv_lane());
        if (p.product.results.d_prob_parts) store_d_probs(p.product, t, notes<BITS>());
    }
}
