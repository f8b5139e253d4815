/* How a warpgroup's 64 x 256 sums leave its registers, in four panels or pieces of 64 right rows. */
#pragma once

#include "gpu/tile/fragment.cuh"
#include "ops/grouped_gemm/gpu_finish.cuh"
#include "ops/grouped_gemm/sm90.cuh"

/* The token of accumulator element e, counted from the thread's first. */
FV_RULE constexpr int token_of(int e) { return e / 4 * 8 + e % 2; }

/* Among the thread's sums, those of `tokens` count, from its first on. STEP 4 takes only the first of its
 * rows. */
template <int COUNT, int STEP = 2>
FV_DEVICE void note_largest(uint32_t *largest, int tokens, const float *x) {
#pragma unroll
    for (int e = 0; e < COUNT; e += STEP)
        for (int i = e; i < e + 2; i++)
            if (token_of(i) < tokens) *largest = max(*largest, fv_magnitude_bits(x[i]));
}

/* ---- A plain result ----
 *
 * Beside bfloat16 stages the staging has room for half of it. The other half then waits in registers until
 * the next tile is under way. */

/* Those of two of a tile's tokens. They are asked for before its main loop, and so have arrived after it. */
struct own_scales {
    float row_scale[2], prob[2];
};

FV_DEVICE bool has_token_scales(const fv_results &r) {
    return fv_present(&r.row_scale) || fv_present(&r.prob);
}

FV_DEVICE own_scales load_own_scales(const fv_results &r, const fv_tile &tile) {
    own_scales own;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int token =
            tile.right_row + min((int)threadIdx.x % FV_WARPGROUP + i * FV_WARPGROUP, tile.right_rows - 1);
        own.row_scale[i] = fv_load_float_or(&r.row_scale, token, 1.0f);
        own.prob[i] = fv_load_float_or(&r.prob, token, 1.0f);
    }
    return own;
}

FV_DEVICE void scale_tokens(float *token_scales, int group, own_scales own, float (&d)[128]) {
#pragma unroll
    for (int i = 0; i < 2; i++)
        token_scales[threadIdx.x % FV_WARPGROUP + i * FV_WARPGROUP] = own.row_scale[i] * own.prob[i];
    sync_group(group);
#pragma unroll
    for (int e = 0; e < 128; e += 4) {
        const float2 pair = *(const float2 *)&token_scales[2 * e + 2 * (fv_lane() % 4)];
        d[e] *= pair.x, d[e + 1] *= pair.y, d[e + 2] *= pair.x, d[e + 3] *= pair.y;
    }
    sync_group(group);
}

FV_DEVICE void report_largest(const fv_product &q, const fv_tile &tile, const float (&d)[128]) {
    const int rows = q.left_layout.rows - tile.left_row - (int)(fv_thread_here() / 32 * 16);
    const int tokens = fv_uniform(tile.right_rows), own = (int)(fv_thread_here() % 4 * 2);
    uint32_t of_rows[2] = {};
#pragma unroll
    for (int first = 0; first < FV_RIGHT_ROWS; first += 32) {
        if (first >= tokens) break;
        for (int i = 0; i < 2; i++)
            note_largest<16, 4>(&of_rows[i], tokens - first - own, d + first / 2 + 2 * i);
    }
    fv_report_largest(q.results, tile.expert, {{max(rows > 0 ? of_rows[0] : 0, rows > 8 ? of_rows[1] : 0)}});
}

struct half_result {
    fv_fragment panels[2];
};

template <int TYPE>
FV_DEVICE void round_result(const float (&d)[128], half_result *first, half_result *second) {
    *first = {{fv_round_fragment<TYPE>(d), fv_round_fragment<TYPE>(d + 32)}};
    *second = {{fv_round_fragment<TYPE>(d + 64), fv_round_fragment<TYPE>(d + 96)}};
}

FV_DEVICE void stage_half(const fv_product &q, const char *staging, const half_result &half) {
    const uint32_t panels = fv_shared_address(staging);
    if (q.flipped) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            fv_store_fragment<true>(
                panels + fv_fragment_offset<true>(fv_warp_in_group()) + i * FV_PANEL_BYTES, half.panels[i]);
    } else {
#pragma unroll
        for (int i = 0; i < 2; i++)
            fv_store_fragment<false>(
                panels + fv_fragment_offset<false>(fv_warp_in_group()) + i * FV_PANEL_BYTES, half.panels[i]);
    }
}

template <int BITS>
FV_DEVICE void stage_held(const fv_product &q, int group, const half_result &held) {
    fv_pipe *pipe = &shared<BITS>()->c.stagings[group];
    fv_pipe_reserve(pipe, 1);
    stage_half(q, shared<BITS>()->stagings[group], held);
    fv_arrive(&pipe->full);
}

template <int BITS>
FV_DEVICE void stage_result(const fv_product &q, int group, uint32_t number, const own_scales *own,
                            float (&sums)[128], half_result *held) {
    constexpr int PARTS = shared_layout<BITS>::PARTS;
    fv_pipe *pipe = &shared<BITS>()->c.stagings[group];
    char *staging = shared<BITS>()->stagings[group];
    half_result first;
    fv_pipe_reserve(pipe, PARTS * number);
    if (has_token_scales(q.results)) scale_tokens((float *)staging, group, *own, sums);
    if (fv_present(&q.results.amax)) report_largest(q, shared<BITS>()->c.tiles[number % RING], sums);
    if (q.results.out.dtype == FV_BFLOAT16)
        round_result<FV_BFLOAT16>(sums, &first, held);
    else
        round_result<FV_FLOAT16>(sums, &first, held);
    stage_half(q, staging, first);
    if (PARTS == 1) stage_half(q, staging + 2 * FV_PANEL_BYTES, *held);
    fv_arrive(&pipe->full);
}

/* For a panel that a tensor map cannot store: one with another expert's rows, or of too many columns. */
FV_DEVICE void copy_panel(char *out, int64_t pitch, const char *panel, fv_area area) {
    const int chunk = fv_lane() % 8, rows = 8 * chunk < area.columns ? area.rows - fv_lane() / 8 : 0;
    char *to = out + (area.row + fv_lane() / 8) * pitch + 2 * (int64_t)area.column + chunk * FV_CHUNK_BYTES;
#pragma unroll 1
    for (int first = 0; first < min(rows, (int)FV_TILE_ROWS); first += 32) {
        uint4 chunks[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            chunks[i] = *(const uint4 *)(panel + first * FV_PANEL_ROW_BYTES +
                                         fv_swizzle(4 * i + fv_lane() / 8, chunk));
#pragma unroll
        for (int i = 0; i < 8; i++, to += 4 * pitch)
            if (first + 4 * i < rows) __stcg((uint4 *)to, chunks[i]);
    }
}

/* For both warpgroups, or for one if there are two `storers`. */
template <int BITS>
FV_DEVICE void store_tiles(const sm90_params &p, int first_group, int storers) {
    const fv_product &q = p.product;
    shared_layout<BITS> *s = shared<BITS>();
    constexpr int PARTS = shared_layout<BITS>::PARTS;
    const int64_t pitch = 2 * q.results.out.shape[q.wgrad ? 2 : 1];
    /* A shallow weight gradient would push its own operands out of L2. */
    const uint64_t policy = fv_cache_policy(BITS == 16 && q.wgrad);
    for (uint32_t number = 0;; number++) {
        /* A copy, since the last half is stored when the ring has moved on. */
        const fv_tile tile = await_tile(&s->c, number);
        if (tile.depth < 0) return;
#pragma unroll 1
        for (int turn = first_group; turn < 2 * PARTS; turn += storers) {
            const int group = turn % 2, part = turn / 2;
            fv_pipe_await(&s->c.stagings[group], PARTS * number + part);
            fv_fence_async_shared();
#pragma unroll 1
            for (int i = 0; i < 4 / PARTS; i++) {
                const fv_area area = fv_area_of(q, tile, group * FV_TILE_ROWS, (2 * part + i) * FV_TILE_ROWS);
                const char *panel = s->stagings[group] + i * FV_PANEL_BYTES;
                if (area.rows <= 0 || area.columns <= 0) break;

                if (!p.out_mapped || (!q.wgrad && area.rows < FV_TILE_ROWS))
                    copy_panel(tile.out, pitch, panel, area);
                else if (fv_lane() == 0)
                    fv_stack_store(
                        map_of(q, OUT_MAP, tile.expert, &p.out_map),
                        {q.wgrad ? matrix_of(&q, OUT_MAP, tile.expert) : 0, area.row, 2 * area.column},
                        fv_shared_address(panel), policy);
            }
            fv_bulk_commit();
            fv_bulk_wait_read<0>();
            fv_pipe_release(&s->c.stagings[group]);
        }
    }
}

/* ---- Any other result ---- */

/* The warp's strip of a piece. */
FV_DEVICE fv_area own_strip(const fv_product &q, const fv_tile &tile, int group, int piece) {
    return fv_skip_rows(fv_area_of(q, tile, group * FV_TILE_ROWS, piece * FV_TILE_ROWS),
                        fv_warp_in_group() * FV_STRIP_ROWS);
}

template <bool FLIPPED>
FV_DEVICE void stage_piece(char *piece, const float *d) {
    const uint32_t thread = fv_thread_here(), left = thread / 32 % 4 * 16 + thread / 4 % 8;
#pragma unroll
    for (int e = 0; e < 32; e++) {
        const uint32_t first =
            fv_piece_offset(FLIPPED, (int)left + 8 * (e / 2 % 2), 2 * (int)(thread % 4) + e % 2);
        const uint32_t step = fv_piece_offset(FLIPPED, 0, e / 4 * 8);
        *(float *)(piece + (FLIPPED ? first + step : first ^ step)) = d[e];
    }
}

/* If ptxas cannot see that a warp's branches here are uniform, it takes the
 * main loops for divergent too, and keeps their counters out of uniform registers. */
FV_DEVICE void finish_tile(const fv_product &q, const fv_tile &tile, int group, char *piece,
                           float (&d)[128]) {
    const int pieces = fv_uniform((tile.right_rows + FV_TILE_ROWS - 1) / FV_TILE_ROWS);
    if (!pieces) return;
    fv_row_factors factors = fv_load_row_factors(q.results, own_strip(q, tile, group, 0));
    const auto stage = [&](const float *sums) {
        q.flipped ? stage_piece<true>(piece, sums) : stage_piece<false>(piece, sums);
    };
    /* Out of the loop, the first piece leaves its registers to the epilogue. */
    stage(d);
    fv_largest largest = {};
#pragma unroll 1
    for (int i = 0;; i++) {
        const fv_row_factors next = fv_load_row_factors(q.results, own_strip(q, tile, group, i + 1));
        sync_group(group);
        fv_area area = own_strip(q, tile, group, i);
        area.rows = fv_uniform(area.rows), area.columns = fv_uniform(area.columns);
        fv_finish_strip<true>(q, tile, piece + fv_warp_in_group() * FV_STRIP_BYTES, area, factors, &largest);
        sync_group(group);
        if (i + 1 == pieces) break;
        if (i == 0) stage(d + 32);
        if (i == 1) stage(d + 64);
        if (i == 2) stage(d + 96);
        factors = next;
    }
    fv_report_largest(q.results, tile.expert, largest);
}
