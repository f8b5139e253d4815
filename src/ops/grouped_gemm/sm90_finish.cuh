/* How the warpgroups that multiply finish the pieces of sm90_pieces.cuh, in the accumulator's own layout.
 *
 * In a GLU a warp has a band of 16 columns. Of a step of 16 tokens, a thread has two columns of four. */
#pragma once

#include "ops/grouped_gemm/sm90_pieces.cuh"
#include "ops/grouped_gemm/sm90_store.cuh"

/* Where in a pair of panels the thread's gates, or ups, start that go with this band of out's panel. */
FV_DEVICE uint32_t pair_offset(const fv_activation &f, int band, bool up) {
    return (f.interleaved ? band / 2 : up) * FV_PANEL_BYTES +
           fv_fragment_offset<true>(f.interleaved ? band % 2 + 2 * up : band);
}

FV_DEVICE void store_step(uint32_t start, int step, const float *x) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = fv_pack<FV_BFLOAT16>(x[2 * i], x[2 * i + 1]);
    fv_store_matrices<true>(fv_fragment_step<true, FV_PANEL_ROW_BYTES>(start, step), pairs);
}

/* `own` points to the entry of the thread's first token. */
FV_DEVICE float entry_of(const float *own, int e) {
    const float2 pair = *(const float2 *)(own + token_of(e & -2));
    return e % 2 ? pair.y : pair.x;
}

struct piece_place {
    int group, slot;
    int token, tokens; /* the thread's first in the tile, and how many are live from there on */
};

/* Warps 0 and 1 have gates, and warps 2 and 3 their ups. They swap halves, so that the first two finish the
 * piece's first 32 tokens, and the others the rest. */
template <int BITS, int KIND>
FV_DEVICE void finish_forward_piece(const fv_results &r, piece_place at, float *d, fv_largest *largest) {
    const int thread = (int)(fv_thread_here() % FV_WARPGROUP), band = 2 * at.group + thread / 32 % 2;
    const bool up = fv_uniform(thread >= 64);
    const uint32_t pair = fv_shared_address(shared<BITS>()->rights[at.slot]);
    float4 *swapped = (float4 *)spare_panel<BITS>(at.slot, at.group);
#pragma unroll
    for (int e = 0; e < 32; e++) d[e] *= entry_of(notes<BITS>()->factors + at.token, e);
    const auto send = [&](const float *x) {
#pragma unroll
        for (int i = 0; i < 4; i++, x += 4)
            swapped[i * FV_WARPGROUP + thread] = make_float4(x[0], x[1], x[2], x[3]);
    };
    const auto receive = [&](float *x) {
#pragma unroll
        for (int i = 0; i < 4; i++, x += 4) {
            const float4 four = swapped[i * FV_WARPGROUP + (thread ^ 64)];
            x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
        }
    };
    up ? send(d) : send(d + 16);
#pragma unroll
    for (int step = 0; step < 4; step++)
        store_step(pair + pair_offset(r.activation, band, up), step, d + 8 * step);
    sync_group(at.group);
    up ? receive(d) : receive(d + 16);
#pragma unroll
    for (int e = 0; e < 16; e++)
        d[e] = fv_apply_glu<KIND>(r.activation, d[e], d[16 + e]).value *
               entry_of(notes<BITS>()->probs + at.token + 32 * up, e);
#pragma unroll
    for (int step = 0; step < 2; step++)
        store_step(pair + 2 * FV_PANEL_BYTES + fv_fragment_offset<true>(band), 2 * up + step, d + 8 * step);
    if (fv_present(&r.amax)) note_largest<16>(&largest->bits[0], at.tokens - 32 * up, d);
}

/* The gradient takes the input's place. */
template <int BITS, int KIND>
FV_DEVICE void finish_backward_piece(const fv_results &r, piece_place at, const float *d,
                                     fv_largest *largest) {
    const uint32_t thread = fv_thread_here(), lane = thread % 32, warp = thread / 32;
    const int band = (int)(warp % 4);
    const uint32_t pair = fv_shared_address(shared<BITS>()->rights[at.slot]) + 2 * at.group * FV_PANEL_BYTES;
    const uint32_t sides[2] = {pair + pair_offset(r.activation, band, false),
                               pair + pair_offset(r.activation, band, true)};
    const uint32_t out =
        fv_shared_address(spare_panel<BITS>(at.slot, at.group)) + fv_fragment_offset<true>(band);
    const float pre_scale = notes<BITS>()->pre_scale;
    const auto load = [&](uint32_t(&pairs)[2][4], int step) {
        for (int side = 0; side < 2; side++)
            fv_load_matrices<true>(pairs[side],
                                   fv_fragment_step<true, FV_PANEL_ROW_BYTES>(sides[side], step));
    };
    uint32_t pre[2][4];
    float d_prob = 0.0f;
    load(pre, 0);
#pragma unroll
    for (int step = 0; step < 4; step++) {
        float x[2][8], values[8], d_probs[4] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float2 two = fv_unpack<FV_BFLOAT16>(pre[i / 4][i % 4]);
            x[i / 4][i % 4 * 2] = pre_scale * two.x, x[i / 4][i % 4 * 2 + 1] = pre_scale * two.y;
        }
        if (step < 3) load(pre, step + 1);
#pragma unroll
        for (int e = 0; e < 8; e++) {
            const fv_glu_result glu = fv_apply_glu<KIND>(r.activation, x[0][e], x[1][e]);
            const float sum = d[8 * step + e],
                        scaled = sum * entry_of(notes<BITS>()->factors + at.token, 8 * step + e);
            d_probs[e / 4 * 2 + e % 2] += sum * glu.value;
            x[0][e] = scaled * glu.d_gate, x[1][e] = scaled * glu.d_up;
            values[e] = entry_of(notes<BITS>()->probs + at.token, 8 * step + e) * glu.value;
        }
        store_step(sides[0], step, x[0]), store_step(sides[1], step, x[1]), store_step(out, step, values);
        /* The eight lanes that share tokens each end with the sum for one token of two steps. */
        const float share = fv_spread_sums<4>(d_probs);
        if (step % 2)
            notes<BITS>()
                ->d_probs[warp][at.token + 16 * (step - 1 + lane / 16) + lane / 8 % 2 * 8 + lane / 4 % 2] =
                fv_sum_lane_pair<16>(make_float2(d_prob, share));
        d_prob = share;
        if (!fv_present(&r.amax)) continue;
        for (int side = 0; side < 2; side++)
            note_largest<8>(&largest->bits[side], at.tokens - 16 * step, x[side]);
    }
}

/* A panel has 32 columns of the result. */
template <bool FLIPPED>
FV_DEVICE void finish_wgrad_piece(char *panels, const float *d) {
    const uint32_t thread = fv_thread_here(), left = thread / 32 % 4 * 16 + thread / 4 % 8,
                   right = thread % 4 * 2;
    const auto offset = [](uint32_t row, uint32_t column) {
        return column / 32 * FV_PANEL_BYTES + fv_swizzle((int)row, (int)(column % 32 / 4)) + column % 4 * 4;
    };
#pragma unroll
    for (int e = 0; e < 32; e += FLIPPED ? 1 : 2) {
        const uint32_t own_left = left + e / 2 % 2 * 8;
        if constexpr (FLIPPED)
            *(float *)(panels + offset(right + e % 2, own_left) + e / 4 * 8 * FV_PANEL_ROW_BYTES) = d[e];
        else
            *(float2 *)(panels + (offset(own_left, right) ^ offset(0, e / 4 * 8))) =
                make_float2(d[e], d[e + 1]);
    }
}

/* Calls `finish` with each piece's number and slot, and its sums at the start of `d`. */
template <int BITS, typename Finish>
FV_DEVICE void for_each_piece(const sm90_params &p, const fv_tile &tile, ring_place *ring, float (&d)[128],
                              Finish finish) {
    control *c = &shared<BITS>()->c;
    const int pieces = piece_count(tile);
    const bool frees = fv_uniform(fv_thread_here() >= 32);
#pragma unroll 1
    for (int piece = 0;; piece++) {
        if (!p.only_mapped) await(&c->copied[ring->slot], ring->parity);
        await(&c->fetched[ring->slot], ring->parity);
        finish(piece, ring->slot);
        fv_arrive(&c->finished[ring->slot]);
        if (frees) release<BITS>(c, ring->slot, (int)(fv_thread_here() % 32));
        advance(ring);
        if (piece + 1 == pieces) break;
        const auto take = [&](const float *next) {
#pragma unroll
            for (int e = 0; e < 32; e++) d[e] = next[e];
        };
        piece == 0 ? take(d + 32) : piece == 1 ? take(d + 64) : take(d + 96);
    }
}

template <int BITS, int KIND, bool BACKWARD>
FV_DEVICE void finish_glu(const sm90_params &p, uint32_t number, int group, ring_place *ring,
                          float (&d)[128]) {
    const fv_results &r = p.product.results;
    const fv_tile &tile = shared<BITS>()->c.tiles[number % RING];
    const int expert = fv_uniform(tile.expert);
    const int tokens = fv_uniform(
        tile.left_row + (int)(fv_thread_here() / 32 * 16) < p.product.left_layout.rows ? tile.right_rows : 0);
    await(&shared<BITS>()->c.noted, number & 1);
    fv_largest largest = {};
    for_each_piece<BITS>(p, tile, ring, d, [&](int piece, int slot) {
        const int token = piece * FV_TILE_ROWS + (int)(fv_thread_here() % 4 * 2);
        const piece_place at = {group, slot, token, tokens - token};
        if constexpr (BACKWARD)
            finish_backward_piece<BITS, KIND>(r, at, d, &largest);
        else
            finish_forward_piece<BITS, KIND>(r, at, d, &largest);
    });
    fv_report_largest(r, expert, largest);
}

template <int BITS>
FV_DEVICE void finish_pieces(const sm90_params &p, uint32_t number, int group, ring_place *ring,
                             float (&d)[128]) {
    const bool clamped = p.product.results.activation.kind == FV_CLAMPED_GLU;
    if (p.product.wgrad)
        for_each_piece<BITS>(p, shared<BITS>()->c.tiles[number % RING], ring, d, [&](int, int slot) {
            char *panels = shared<BITS>()->rights[slot] + 2 * group * FV_PANEL_BYTES;
            p.product.flipped ? finish_wgrad_piece<true>(panels, d) : finish_wgrad_piece<false>(panels, d);
        });
    else if (is_backward(p) && clamped)
        finish_glu<BITS, FV_CLAMPED_GLU, true>(p, number, group, ring, d);
    else if (is_backward(p))
        finish_glu<BITS, FV_SWIGLU, true>(p, number, group, ring, d);
    else if (clamped)
        finish_glu<BITS, FV_CLAMPED_GLU, false>(p, number, group, ring, d);
    else
        finish_glu<BITS, FV_SWIGLU, false>(p, number, group, ring, d);
}
