/* The warpgroups that multiply. */
#pragma once

#include "gpu/ptx/wgmma.cuh"
#include "ops/grouped_gemm/gpu_packed.cuh"
#include "ops/grouped_gemm/sm90_finish.cuh"

struct worker {
    int group;
    ring_place at;
    uint32_t number; /* of its tile */
    int depth, stages;

    half_result held; /* of the tile before */
};

/* Once a tile's first products are under way, the other group may start, and `held` is staged. */
template <bool PLAIN, typename Stage>
FV_DEVICE void for_each_stage(const sm90_params &p, const worker &w, Stage multiply_stage) {
    int stage = 0, end = min(2, w.stages);
#pragma unroll 1
    for (bool first = true; first || stage < end; first = false, end = w.stages) {
#pragma unroll 1
        do multiply_stage(stage);
        while (++stage < end);
        if (!first) break;
        if (threadIdx.x == 0) fv_arrive(&shared<16>()->c.started[w.number % RING]);
        if (PLAIN && w.number) stage_held<16>(p.product, w.group, w.held);
    }
}

/* ptxas serialises every wgmma if two main loops share an accumulator, so each has its own. The factors of
 * the thread's two rows are for packed operands: see scale_sums. */
template <int BITS, int COUNT>
FV_DEVICE void end_tile(control *c, float2 factors, int slot, int lane, float (&d)[COUNT],
                        float (&sums)[128]) {
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
    release<BITS>(c, slot, lane);
#pragma unroll
    for (int e = 0; e < 128; e++)
        sums[e] = e < COUNT ? (BITS == 16 ? d[e] : d[e] * (e & 2 ? factors.y : factors.x)) : 0.0f;
    fv_wgmma_pin(sums);
}

/* Beside bfloat16 the factor is seldom needed, and a shallow tile has no time to spare. */
FV_DEVICE void scale_sums(float factor, float (&sums)[128]) {
    if (!__any_sync(~0u, factor != 1.0f)) return;
#pragma unroll
    for (int e = 0; e < 128; e++) sums[e] *= factor;
}

template <bool PLAIN, int WIDTH, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED>
FV_DEVICE void multiply_bfloat16(const sm90_params &p, worker *w, float (&sums)[128]) {
    shared_layout<16> *s = shared<16>();
    float d[WIDTH / 2];
    fv_wgmma_claim<!PLAIN>(d);
    int previous = 0;
    for_each_stage<PLAIN>(p, *w, [&](int stage) {
        const int slot = w->at.slot;
        const uint64_t left = fv_descriptor(fv_shared_address(s->lefts[slot]) + w->group * FV_PANEL_BYTES);
        const uint64_t right = fv_descriptor(fv_shared_address(s->rights[slot]), FV_PANEL_BYTES);
        if (!p.only_mapped) await(&s->c.copied[slot], w->at.parity);
        await(&s->c.fetched[slot], w->at.parity);
        fv_wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4; step++)
            fv_wgmma<FV_BFLOAT16, WIDTH, LEFT_TRANSPOSED, RIGHT_TRANSPOSED>(
                d, fv_descriptor_advance(left, step * step_bytes(LEFT_TRANSPOSED)),
                fv_descriptor_advance(right, step * step_bytes(RIGHT_TRANSPOSED)), stage > 0 || step > 0);
        fv_wgmma_commit();
        fv_wgmma_wait<1>();
        if (stage > 0) release<16>(&s->c, previous, fv_lane());
        previous = slot;
        advance(&w->at);
    });
    end_tile<16>(&s->c, {}, previous, fv_lane(), d, sums);
}

/* Each step is decoded while those before it run. While tensor cores are busy a warp issues an instruction
 * every five clocks or so, so the rest of a stage's work is spread between the steps, and has no choices to
 * make. No step waits for a load or a shuffle of its own. The USUAL formats are E4M3, and NVFP4. */
template <bool PLAIN, int WIDTH, int BITS, bool USUAL, bool TRANSPOSED>
FV_DEVICE void multiply_packed(const sm90_params &p, worker *w, float (&sums)[128]) {
    shared_layout<BITS> *s = shared<BITS>();
    /* What follows from it is then worked out here, and neither kept through the epilogue nor again in the
     * loop. */
    const uint32_t thread = fv_kept(threadIdx.x) % (2 * FV_WARPGROUP);
    const int band = (int)(thread / 32);
    fv_decoder decoder =
        fv_decoder_of<BITS>(USUAL ? FV_FLOAT8_E4M3 : FV_FLOAT8_E5M2, p.product.left.scales.dtype,
                            p.product.left_layout, (int)(thread % 32));
    decoder.transposed = TRANSPOSED, decoder.e4m3_scales = BITS == 4 && USUAL;
    decoder.short_blocks |= decoder.e4m3_scales;
    const int ups = PLAIN ? 0 : p.product.left_layout.ups,
              left_row = PLAIN ? 0 : s->c.tiles[w->number % RING].left_row;
    const char *own_scales =
        scale_tile<BITS>(ups, 16 * band) + fv_own_scales(decoder, fv_stored_row(left_row + 16 * band, ups));
    await(&s->c.copied[w->at.slot], w->at.parity);
    fv_codes<BITS> codes;
    if constexpr (TRANSPOSED) {
        for (int half = 0; half < 2; half++)
            fv_load_transposed(s->lefts[w->at.slot], band, decoder.lane, half, codes.words);
        fv_trade_transposed(decoder.lane, 0, codes.words);
    } else {
        fv_read_words<BITS>(decoder, s->lefts[w->at.slot], band, codes.words);
    }
    codes.scales = fv_decode_scales(
        decoder, fv_read_scales(decoder, own_scales + w->at.slot * FV_SCALE_TILE_BYTES, 0), w->depth);
    float d[WIDTH / 2] = {};
    fv_wgmma_pin(d);
    uint32_t notes[2] = {};
    uint2 scales;
    int previous = 0;
    int stage = 0;
#pragma unroll 1
    do {
        const ring_place at = w->at;
        const uint64_t right = fv_descriptor(fv_shared_address(s->rights[at.slot]));
        advance(&w->at);
        /* The last stage is read again, which costs less than a branch. */
        const ring_place next = stage + 1 < w->stages ? w->at : at;
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t a[4];
            if constexpr (TRANSPOSED)
                if (step % 2 == 0) fv_order_transposed(decoder.lane, step / 2, codes.words);
            fv_decode_step(decoder, codes, step, a);
            if constexpr (BITS == 8)
                for (int i = 0; i < 2; i++) fv_note_specials(decoder, codes.words[i][step], &notes[i]);
            if (step == 0) await(&s->c.fetched[at.slot], at.parity);
            if (step == (TRANSPOSED ? 1 : 2)) await(&s->c.copied[next.slot], next.parity);
            if (step == 2)
                scales = fv_read_scales(decoder, own_scales + next.slot * FV_SCALE_TILE_BYTES, stage + 1);
            if constexpr (!TRANSPOSED) {
                if (step == 3) fv_read_words<BITS>(decoder, s->lefts[next.slot], band, codes.words);
            } else if (step % 2) {
                fv_load_transposed(s->lefts[next.slot], band, decoder.lane, step / 2, codes.words);
            } else {
                fv_trade_transposed(decoder.lane, 1 - step / 2, codes.words);
            }
            if (step == 3)
                codes.scales = fv_decode_scales(decoder, scales, w->depth - (stage + 1) * FV_STAGE_DEPTH);
            fv_wgmma_fence();
            fv_wgmma_from_registers<FV_BFLOAT16, WIDTH, false>(
                d, a, fv_descriptor_advance(right, step * step_bytes(false)), true);
            fv_wgmma_commit();
            fv_wgmma_wait<1>();
            if (step == 0 && stage > 0) release<BITS>(&s->c, previous, decoder.lane);
        }
        previous = at.slot;
    } while (++stage < w->stages);
    const float factor = s->c.tiles[w->number % RING].factor;
    float2 factors = make_float2(factor, factor);
    if (BITS == 8 && __ballot_sync(~0u, fv_has_specials(notes[0])) >> (decoder.lane & ~3) & 15)
        factors.x = NAN;
    if (BITS == 8 && __ballot_sync(~0u, fv_has_specials(notes[1])) >> (decoder.lane & ~3) & 15)
        factors.y = NAN;
    end_tile<BITS>(&s->c, factors, previous, decoder.lane, d, sums);
}

template <int BITS, bool PLAIN, bool USUAL, bool TRANSPOSED>
FV_DEVICE void multiply_any_width(const sm90_params &p, worker *w, int width, float (&sums)[128]) {
    /* With all widths of transposed E5M2 too, ptxas spills the sums. The columns past a tile's are never
     * used. */
    if (width == 256 || (TRANSPOSED && !USUAL))
        return multiply_packed<PLAIN, 256, BITS, USUAL, TRANSPOSED>(p, w, sums);
    if (width == 192) return multiply_packed<PLAIN, 192, BITS, USUAL, TRANSPOSED>(p, w, sums);
    if (width == 128) return multiply_packed<PLAIN, 128, BITS, USUAL, TRANSPOSED>(p, w, sums);
    multiply_packed<PLAIN, 64, BITS, USUAL, TRANSPOSED>(p, w, sums);
}

template <int BITS, bool PLAIN, bool TRANSPOSED>
FV_DEVICE void multiply_either_format(const sm90_params &p, worker *w, int width, float (&sums)[128]) {
    if ((BITS == 8 ? p.product.left.data : p.product.left.scales).dtype == FV_FLOAT8_E4M3)
        multiply_any_width<BITS, PLAIN, true, TRANSPOSED>(p, w, width, sums);
    else
        multiply_any_width<BITS, PLAIN, false, TRANSPOSED>(p, w, width, sums);
}

template <bool PLAIN, int WIDTH, bool RIGHT_TRANSPOSED>
FV_DEVICE void multiply_either_left(const sm90_params &p, worker *w, float (&sums)[128]) {
    if (p.product.left_layout.transposed)
        multiply_bfloat16<PLAIN, WIDTH, true, RIGHT_TRANSPOSED>(p, w, sums);
    else
        multiply_bfloat16<PLAIN, WIDTH, false, RIGHT_TRANSPOSED>(p, w, sums);
}

template <int BITS, bool PLAIN>
FV_DEVICE void multiply(const sm90_params &p, worker *w, int width, float (&sums)[128]) {
    if constexpr (BITS == 16) {
        if (p.product.right_layout.transposed && width == 256)
            return multiply_either_left<PLAIN, 256, true>(p, w, sums);
        if (p.product.right_layout.transposed) return multiply_either_left<PLAIN, 128, true>(p, w, sums);
        if (width == 256) return multiply_either_left<PLAIN, 256, false>(p, w, sums);
        if (width == 192) return multiply_either_left<PLAIN, 192, false>(p, w, sums);
        multiply_either_left<PLAIN, 128, false>(p, w, sums);
    } else {
        if constexpr (BITS == 8)
            if (p.product.left_layout.transposed)
                return multiply_either_format<BITS, PLAIN, true>(p, w, width, sums);
        multiply_either_format<BITS, PLAIN, false>(p, w, width, sums);
    }
}

/* In bfloat16 the first group starts each tile ahead of the second, so that each one's epilogue runs beside
 * the other's products. */
template <int BITS, bool PLAIN>
FV_DEVICE void multiply_tiles(const sm90_params &p, int group) {
    const fv_results &r = p.product.results;
    shared_layout<BITS> *s = shared<BITS>();
    const bool scaled = PLAIN && has_token_scales(r);
    worker w = {group};
    for (;; w.number++) {
        const fv_tile &tile = await_tile(&s->c, w.number);
        w.depth = fv_uniform(tile.depth);
        if (w.depth < 0) break;
        w.stages = fv_stage_count(w.depth);

        const own_scales own = scaled ? load_own_scales(r, tile) : own_scales{};
        const int width = fv_uniform(tile_width<BITS>(p.product, tile));
        if (BITS == 16 && group == 1) await(&s->c.started[w.number % RING], w.number / RING & 1);
        float sums[128];
        multiply<BITS, PLAIN>(p, &w, width, sums);
        if (BITS == 16) scale_sums(tile.factor, sums);
        if constexpr (PLAIN) {
            stage_result<BITS>(p.product, group, w.number, &own, sums, &w.held);
        } else if (p.in_pieces) {
            finish_pieces<BITS>(p, w.number, group, &w.at, sums);
        } else {
            finish_tile(p.product, tile, group, s->stagings[group], sums);
        }
    }
    if (PLAIN && shared_layout<BITS>::PARTS == 2 && w.number) stage_held<BITS>(p.product, group, w.held);
}
