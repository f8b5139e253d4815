/* The epilogues for any results. A tile's sums, times its factor, pass through shared memory as float32, in
 * pieces 64 columns wide, which puts a gate beside its up whichever operand the columns came from. A warp
 * then finishes a strip of 16 rows, a few at a time. */
#pragma once

#include "gpu/ptx/address.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/tile/reduce.cuh"
#include "ops/grouped_gemm/gpu.cuh"
#include "rules/softmax.h"

enum {
    FV_PIECE_ROW_BYTES = 4 * FV_PANEL_COLUMNS,
    FV_STRIP_ROWS = 16,
    FV_STRIP_BYTES = FV_STRIP_ROWS * FV_PIECE_ROW_BYTES
};

/* Neither the lanes that write a piece nor those that read it meet a bank conflict. */
FV_DEVICE uint32_t fv_chunk_offset(int row, int chunk) {
    return fv_swizzle<FV_PIECE_ROW_BYTES>(row, chunk ^ chunk >> 3);
}

/* Where a piece keeps the sum of left row `left` and right row `right`. It is linear under exclusive or. */
FV_DEVICE uint32_t fv_piece_offset(bool flipped, int left, int right) {
    const int row = flipped ? right : left, column = flipped ? left : right;
    return fv_chunk_offset(row, column / 4) + column % 4 * 4;
}

/* The rows and columns of the result that a piece covers. */
struct fv_area {
    int row, rows, column, columns;
};

/* The part of a tile from these rows of its operands on. */
FV_DEVICE fv_area fv_area_of(const fv_product &p, const fv_tile &tile, int left, int right) {
    const int first_left = tile.left_row + left, lefts = p.left_layout.rows - first_left;
    const int first_right = tile.right_row + right, rights = tile.right_rows - right;
    return p.flipped ? fv_area{first_right, rights, first_left, lefts}
                     : fv_area{first_left, lefts, first_right, rights};
}

FV_DEVICE fv_area fv_skip_rows(fv_area area, int rows) {
    return {area.row + rows, area.rows - rows, area.column, area.columns};
}

/* Adjacent values of a row. */
enum { FV_RUN = 4 };

struct fv_run {
    float x[FV_RUN];
};

/* In 16 bits, only the first two words. */
FV_DEVICE uint4 fv_load_run(const char *from, int32_t dtype) {
    if (dtype == FV_FLOAT32) return *(const uint4 *)from;
    const uint2 v = *(const uint2 *)from;
    return make_uint4(v.x, v.y, 0, 0);
}

FV_DEVICE fv_run fv_widen_run(int32_t dtype, uint4 bits) {
    if (dtype == FV_FLOAT32)
        return {{fv_float_of(bits.x), fv_float_of(bits.y), fv_float_of(bits.z), fv_float_of(bits.w)}};
    const auto widen = [&](uint32_t pair) {
        return dtype == FV_BFLOAT16 ? fv_unpack<FV_BFLOAT16>(pair) : fv_unpack<FV_FLOAT16>(pair);
    };
    const float2 low = widen(bits.x), high = widen(bits.y);
    return {{low.x, low.y, high.x, high.y}};
}

template <int TYPE>
FV_DEVICE uint4 fv_round_run(const fv_run &v) {
    return make_uint4(fv_pack<TYPE>(v.x[0], v.x[1]), fv_pack<TYPE>(v.x[2], v.x[3]), 0, 0);
}

FV_DEVICE uint4 fv_round_run(int32_t dtype, const fv_run &v) {
    if (dtype == FV_FLOAT32)
        return make_uint4(fv_bits_of(v.x[0]), fv_bits_of(v.x[1]), fv_bits_of(v.x[2]), fv_bits_of(v.x[3]));
    return dtype == FV_BFLOAT16 ? fv_round_run<FV_BFLOAT16>(v) : fv_round_run<FV_FLOAT16>(v);
}

FV_DEVICE void fv_store_run(char *to, int32_t dtype, const fv_run &v) {
    const uint4 bits = fv_round_run(dtype, v);
    if (dtype == FV_FLOAT32)
        *(uint4 *)to = bits;
    else
        *(uint2 *)to = make_uint2(bits.x, bits.y);
}

/* Where a lane is in a matrix. */
struct fv_place {
    char *at;
    int64_t pitch;
    int32_t dtype;
};

FV_DEVICE fv_place fv_place_in(const fv_tensor &t, int row, int64_t column) {
    const int64_t size = t.dtype == FV_FLOAT32 ? 4 : 2;
    return {(char *)t.data + size * (row * t.stride[0] + column), size * t.stride[0], t.dtype};
}

FV_DEVICE void fv_store_below(const fv_place &place, int rows, const fv_run &v) {
    fv_store_run(place.at + rows * place.pitch, place.dtype, v);
}

/* Each element has one owner, so the order is fixed. Hopper adds in L2, with no wait for the old value. */
template <bool HOPPER>
FV_DEVICE void fv_accumulate_run(char *to, int32_t dtype, const fv_run &v) {
    const uint4 bits = fv_round_run(dtype, v);
    if constexpr (HOPPER) {
        if (dtype == FV_FLOAT32)
            fv_add4((float *)to, v.x[0], v.x[1], v.x[2], v.x[3]);
        else if (dtype == FV_BFLOAT16)
            fv_add_pairs<FV_BFLOAT16>(to, bits.x, bits.y);
        else
            fv_add_pairs<FV_FLOAT16>(to, bits.x, bits.y);
    } else {
        fv_run sum = fv_widen_run(dtype, fv_load_run(to, dtype));
#pragma unroll
        for (int i = 0; i < FV_RUN; i++) sum.x[i] += fv_widen_run(dtype, bits).x[i];
        fv_store_run(to, dtype, sum);
    }
}

FV_DEVICE fv_run fv_read_sums(const char *strip, int row, int column) {
    const float4 four = *(const float4 *)(strip + fv_chunk_offset(row, column / FV_RUN));
    return {{four.x, four.y, four.z, four.w}};
}

FV_DEVICE void fv_scale_run(fv_run *v, float factor) {
#pragma unroll
    for (int i = 0; i < FV_RUN; i++) v->x[i] *= factor;
}

/* The largest magnitudes that a thread has stored in a tile: of out, or of the gates' and ups' gradients. */
struct fv_largest {
    uint32_t bits[2];
};

FV_DEVICE void fv_note_largest(uint32_t *largest, bool live, const fv_run &v) {
    uint32_t bits = *largest;
#pragma unroll
    for (int i = 0; i < FV_RUN; i++) bits = max(bits, fv_magnitude_bits(v.x[i]));
    *largest = live ? bits : *largest;
}

FV_DEVICE void fv_report_largest(const fv_results &r, int expert, fv_largest largest) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (i >= r.amax.ndim) return;
        const uint32_t bits = __reduce_max_sync(~0u, largest.bits[i]);
        if (fv_thread_here() % 32 == 0) atomicMax((uint32_t *)r.amax.data + expert * r.amax.ndim + i, bits);
    }
}

/* Lane l reads the entry of row l % 16. */
FV_DEVICE float fv_row_entries(const fv_tensor &t, fv_area area) {
    return fv_load_float_or(&t, area.row + min(fv_lane() % FV_STRIP_ROWS, area.rows - 1), 1.0f);
}

struct fv_row_factors {
    float row_scales, probs;
};

FV_DEVICE fv_row_factors fv_load_row_factors(const fv_results &r, fv_area area) {
    if (area.rows <= 0) return {};
    return {fv_row_entries(r.row_scale, area), fv_row_entries(r.prob, area)};
}

FV_DEVICE float fv_sigmoid(float x) { return fv_reciprocal(1.0f + fv_exp2(x * -FV_LOG2_E)); }

template <int KIND>
FV_DEVICE fv_glu_result fv_apply_glu(const fv_activation &f, float gate, float up) {
    const fv_glu_terms terms = fv_glu_terms_of(KIND, &f, gate, up);
    return fv_finish_glu(terms, fv_sigmoid(terms.argument.value));
}

struct fv_glus {
    fv_run value, d_gate, d_up;
};

template <int GLU>
FV_DEVICE fv_glus fv_apply_glus(const fv_activation &f, const fv_run &gate, const fv_run &up) {
    fv_glus r;
#pragma unroll
    for (int i = 0; i < FV_RUN; i++) {
        const fv_glu_result one = fv_apply_glu<GLU>(f, gate.x[i], up.x[i]);
        r.value.x[i] = one.value, r.d_gate.x[i] = one.d_gate, r.d_up.x[i] = one.d_up;
    }
    return r;
}

FV_DEVICE fv_glus fv_apply_glus(const fv_activation &f, const fv_run &gate, const fv_run &up) {
    if (f.kind == FV_SWIGLU) return fv_apply_glus<FV_SWIGLU>(f, gate, up);
    return f.kind == FV_CLAMPED_GLU ? fv_apply_glus<FV_CLAMPED_GLU>(f, gate, up)
                                    : fv_apply_glus<FV_SITU_GLU>(f, gate, up);
}

/* A result that is only the scaled sums has the whole warp on two rows, so that each access fills whole cache
 * lines. TYPE is the result's. */
template <bool HOPPER, int TYPE>
FV_DEVICE void fv_finish_sums(const fv_results &r, const fv_tile &tile, const char *strip, fv_area area,
                              fv_row_factors factors, int lane, fv_largest *largest) {
    constexpr int64_t SIZE = TYPE == FV_FLOAT32 ? 4 : 2;
    const int64_t pitch = SIZE * r.out.shape[r.out.ndim == 3 ? 2 : 1];
    const int own = lane % 16 * FV_RUN, first = lane / 16, rows = own < area.columns ? area.rows - first : 0;
    char *to = tile.out + (area.row + first) * pitch + SIZE * (area.column + own);
#pragma unroll
    for (int row = 0; row < FV_STRIP_ROWS; row += 2, to += 2 * pitch) {
        fv_run v = fv_read_sums(strip, first + row, own);
        fv_scale_run(&v, __shfl_sync(~0u, factors.row_scales, first + row));
        fv_scale_run(&v, __shfl_sync(~0u, factors.probs, first + row));
        if (row < rows && r.accumulate) fv_accumulate_run<HOPPER>(to, TYPE, v);
        if (row < rows && !r.accumulate) fv_store_run(to, TYPE, v);
        if (fv_present(&r.amax)) fv_note_largest(&largest->bits[0], row < rows, v);
    }
}

/* A lane has a run in each half of its row. */
FV_DEVICE void fv_finish_forward(const fv_product &p, const fv_tile &tile, const char *strip, fv_area area,
                                 fv_row_factors factors, int lane, fv_largest *largest) {
    constexpr int LANES = FV_GLU_RUN / FV_RUN, ROWS = 32 / LANES;
    const fv_results &r = p.results;
    const bool glu = fv_is_glu(&r.activation);
    const int own = lane % LANES * FV_RUN, first = lane / LANES;
    fv_place pre[2], out[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int column = fv_stored_row(area.column + 32 * half, p.left_layout.ups) + own;
        pre[half] = fv_place_in(r.pre, area.row + first, column);
        out[half] = fv_place_in(r.out, area.row + first, glu ? area.column / 2 + own : column);
    }

    float bias_scales = 0.0f;
    fv_run bias[2] = {};
    if (fv_present(&r.bias)) {
        /* Each lane reads two of the 64. */
        bias_scales = fv_row_entries(r.bias_scale, area);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int column =
                fv_stored_row(area.column + min(32 * half + lane, area.columns - 1), p.left_layout.ups);
            const float entry =
                fv_load_float(&r.bias, tile.expert * r.bias.stride[0] + column * r.bias.stride[1]);
#pragma unroll
            for (int i = 0; i < FV_RUN; i++) bias[half].x[i] = __shfl_sync(~0u, entry, own + i);
        }
    }
#pragma unroll 1
    for (int down = 0; down < FV_STRIP_ROWS; down += ROWS) {
        const int row = first + down;
        const float row_scale = __shfl_sync(~0u, factors.row_scales, row),
                    prob = __shfl_sync(~0u, factors.probs, row);
        const float bias_scale = __shfl_sync(~0u, bias_scales, row);
        const auto live = [&](int half) { return row < area.rows && own + 32 * half < area.columns; };
        fv_run v[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            v[half] = fv_read_sums(strip, row, own + 32 * half);
#pragma unroll
            for (int i = 0; i < FV_RUN; i++)
                v[half].x[i] = row_scale * v[half].x[i] + bias_scale * bias[half].x[i];
            if (live(half) && fv_present(&r.pre)) fv_store_below(pre[half], down, v[half]);
        }
        if (glu) {
            v[0] = fv_apply_glus(r.activation, v[0], v[1]).value;
        } else if (r.activation.kind == FV_SQUARED_RELU) {
#pragma unroll
            for (int i = 0; i < 2 * FV_RUN; i++)
                v[i / FV_RUN].x[i % FV_RUN] = fv_squared_relu(&r.activation, v[i / FV_RUN].x[i % FV_RUN]);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (glu && half) break;
            fv_scale_run(&v[half], prob);
            if (live(half)) fv_store_below(out[half], down, v[half]);
            if (fv_present(&r.amax)) fv_note_largest(&largest->bits[0], live(half), v[half]);
        }
    }
}

/* Brings a strip's share of the GLU's input into L2, ahead of its turn. */
FV_DEVICE void fv_prefetch_pre(const fv_product &p, fv_area area) {
    const fv_results &r = p.results;
    const int row = fv_lane() / 2, column = fv_lane() % 2 * 32;
    if (!fv_present(&r.d_pre) || row >= area.rows || column >= area.columns) return;
    const int64_t size = fv_dtype_bytes(r.pre.dtype);
    const char *gates =
        (const char *)r.pre.data +
        size * ((area.row + row) * r.pre.stride[0] + fv_gate_column(&r.activation, area.column + column));
    fv_prefetch(gates);
    fv_prefetch(gates + size * fv_up_distance(&r.activation, p.left_layout.rows));
}

/* In the GLU's backward a lane has one run of its row, and loads the GLU's input for as many turns at once as
 * registers allow. A wait for one load is a wait for all, so asking for more at each turn would gain nothing.
 */
struct fv_batch {
    static constexpr int LANES = FV_PANEL_COLUMNS / FV_RUN, ROWS = 32 / LANES;
    static constexpr int TURNS = 2;
    uint4 pre[TURNS][2];
};

/* A lane's gates and ups in a strip of `t`, which is the GLU's input or its gradient. */
struct fv_pair_places {
    fv_place of[2];
    int rows; /* from the lane's first on; 0 if it has no columns */
};

FV_DEVICE fv_pair_places fv_pair_places_in(const fv_product &p, const fv_tensor &t, fv_area area, int lane) {
    const fv_activation *f = &p.results.activation;
    const int own = lane % fv_batch::LANES * FV_RUN, first = lane / fv_batch::LANES;
    const int64_t gates = fv_gate_column(f, area.column + own);
    return {{fv_place_in(t, area.row + first, gates),
             fv_place_in(t, area.row + first, gates + fv_up_distance(f, p.left_layout.rows))},
            own < area.columns ? area.rows - first : 0};
}

/* For the first rows of an area. */
FV_DEVICE fv_batch fv_load_batch(const fv_product &p, fv_area area, int lane) {
    const fv_pair_places pre = fv_pair_places_in(p, p.results.pre, area, lane);
    fv_batch b = {};
#pragma unroll
    for (int i = 0; i < 2 * fv_batch::TURNS; i++) {
        const fv_place &place = pre.of[i % 2];
        const int down = i / 2 * fv_batch::ROWS;
        if (down < pre.rows) b.pre[i / 2][i % 2] = fv_load_run(place.at + down * place.pitch, place.dtype);
    }
    return b;
}

FV_DEVICE void fv_finish_backward(const fv_product &p, const fv_tile &tile, const char *strip, fv_area area,
                                  fv_row_factors factors, int lane, fv_largest *largest) {
    constexpr int LANES = fv_batch::LANES;
    const fv_results &r = p.results;
    const int own = lane % LANES * FV_RUN, first = lane / LANES;
    const fv_pair_places d_pre = fv_pair_places_in(p, r.d_pre, area, lane);
    const fv_place out = fv_place_in(r.out, area.row + first, area.column + own);
    float *d_probs = r.d_prob_parts + (int64_t)(area.column / FV_PANEL_COLUMNS) * p.tokens + area.row + first;
    const float pre_scale = fv_load_float_or(&r.pre_scale, tile.expert, 1.0f);
#pragma unroll 1
    for (int top = 0; top < FV_STRIP_ROWS; top += fv_batch::TURNS * fv_batch::ROWS) {
        const fv_batch b = fv_load_batch(p, fv_skip_rows(area, top), lane);
#pragma unroll
        for (int turn = 0; turn < fv_batch::TURNS; turn++) {
            const int down = top + turn * fv_batch::ROWS, row = first + down;
            const bool live = down < d_pre.rows;
            fv_run x[2];
#pragma unroll
            for (int i = 0; i < 2; i++) x[i] = fv_widen_run(r.pre.dtype, b.pre[turn][i]);
            fv_scale_run(&x[0], pre_scale), fv_scale_run(&x[1], pre_scale);

            const float row_scale = __shfl_sync(~0u, factors.row_scales, row),
                        prob = __shfl_sync(~0u, factors.probs, row);
            const fv_run sums = fv_read_sums(strip, row, own);
            fv_glus glus = fv_apply_glus(r.activation, x[0], x[1]);
            float d_prob = 0.0f;
#pragma unroll
            for (int j = 0; j < FV_RUN; j++) {
                const float sum = row_scale * sums.x[j];
                d_prob += sum * glus.value.x[j];
                x[0].x[j] = prob * sum * glus.d_gate.x[j];
                x[1].x[j] = prob * sum * glus.d_up.x[j];
            }
            fv_scale_run(&glus.value, prob);
            if (live) fv_store_below(d_pre.of[0], down, x[0]), fv_store_below(d_pre.of[1], down, x[1]);
            if (live && fv_present(&r.out)) fv_store_below(out, down, glus.value);
            d_prob = fv_lane_sum<LANES>(live ? d_prob : 0.0f);
            if (r.d_prob_parts && live && own == 0) d_probs[down] = d_prob;
            if (fv_present(&r.amax))
                fv_note_largest(&largest->bits[0], live, x[0]),
                    fv_note_largest(&largest->bits[1], live, x[1]);
        }
    }
}

/* Finishes the first 16 rows of an area. */
template <bool HOPPER>
FV_DEVICE void fv_finish_strip(const fv_product &p, const fv_tile &tile, const char *strip, fv_area area,
                               fv_row_factors factors, fv_largest *largest) {
    const fv_results &r = p.results;
    /* What follows from it must not be worked out before the main loop, and kept. */
    const int lane = (int)(fv_thread_here() % 32);
    if (area.rows <= 0 || area.columns <= 0) return;
    if (fv_present(&r.d_pre))
        fv_finish_backward(p, tile, strip, area, factors, lane, largest);
    else if (!fv_only_scales(&r))
        fv_finish_forward(p, tile, strip, area, factors, lane, largest);
    else if (r.out.dtype == FV_FLOAT32)
        fv_finish_sums<HOPPER, FV_FLOAT32>(r, tile, strip, area, factors, lane, largest);
    else if (r.out.dtype == FV_BFLOAT16)
        fv_finish_sums<HOPPER, FV_BFLOAT16>(r, tile, strip, area, factors, lane, largest);
    else
        fv_finish_sums<HOPPER, FV_FLOAT16>(r, tile, strip, area, factors, lane, largest);
}
