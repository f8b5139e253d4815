/* The one product that all three operators are on a GPU: tiles of 128 rows of a left operand by 256 rows of a
 * right one, summed 64 values at a time.
 *
 * Tensor cores take only their left operand from registers. So a packed (FP4 or FP8) left operand is decoded
 * there, in the main loop, and a packed right one is first expanded to bfloat16 in the workspace, a window of
 * rows at a time. The left operand is the weights or, in a weight gradient, the one with more rows. */
#pragma once

#include "gpu/select/team.cuh"
#include "gpu/tile/gather.cuh"
#include "gpu/tile/number.cuh"
#include "rules/activation.h"
#include "rules/experts.h"

enum { FV_LEFT_ROWS = 128, FV_RIGHT_ROWS = 256, FV_STAGE_DEPTH = 64 };

/* Under E4M3 scales, both operands are decoded too small by 2 to this power. */
enum { FV_E4M3_SHORTFALL = 7 };

/* A weight gradient of few tokens waits for its stores, and one of many for its products. Up to this mean
 * depth, tickets come from both ends of the list of experts, so that the two overlap. */
enum { FV_SHALLOW_DEPTH = 512 };

/* A band is some of one expert's right tiles. They take turns on each left tile, so that L2 serves both
 * operands. */
enum { FV_TALLEST_BAND = 8 };

/* Room for an expert's own tensor maps, on Hopper. */
enum { FV_EXPERT_MAP_BYTES = 3 * 128 };

/* How an operand lies in memory, for every expert alike. */
struct fv_layout {
    int32_t rows, bits;
    bool transposed;
    int32_t block_length; /* of its scales */
    int32_t ups;     /* nonzero: the row where a GLU's ups start, which tiles take by turns with the gates */
    int64_t advance; /* the bytes from one stage to the next, unless it is transposed */
};

/* All of an expert's tokens in a weight gradient, and otherwise those of one tile. */
struct fv_span {
    int32_t expert, begin, count;
    int32_t top, height; /* a tile's band, in spans */
    int32_t expanded;    /* its bands' stages that are ready, if they are expanded beside the product */
};

struct fv_queue {
    int32_t spans, drawn;
    int32_t last_end;
    int32_t pieces[2]; /* drawn, of the early spans and of the others */
};

/* What becomes of the sums. The names are those of the public arguments. */
struct fv_results {
    fv_tensor out, out_addresses, pre, d_pre, d_prob, amax;
    fv_tensor bias, row_scale, bias_scale, prob, pre_scale;
    fv_activation activation;
    bool accumulate;
    float *d_prob_parts; /* [groups of 64 columns, T] */
};

struct fv_product {
    fv_operand left, right;
    fv_expert_addresses addresses;
    fv_tensor ends;
    fv_layout left_layout, right_layout;
    fv_layout packed_layout; /* of the right operand before it is expanded */
    bool wgrad, ragged;
    bool flipped; /* the left operand's rows are the result's columns */
    /* The back end's kernel does these jobs of fv_prepare_window itself. */
    bool expands_beside, clears_beside;
    int32_t experts, tokens, token_step, depth;
    int32_t first, count; /* the window of right rows */
    size_t scratch_limit;
    char *expanded; /* [stage, count, 64] */
    char *maps;     /* NULL unless a matrix is given by addresses, or is ragged */
    fv_span *spans;
    fv_queue *queue;
    fv_results results;
};

/* An expert's matrix. The pitch is in bytes, along the axis that is not contiguous. */
struct fv_slab {
    const char *data;
    int64_t pitch;
};

struct fv_tile {
    fv_slab left, right;
    const uint8_t *scales; /* the left operand's */
    char *out;
    int32_t span, expert, left_row, right_row;
    int16_t right_rows;
    bool left_once;       /* no other right tile will want the left one */
    int32_t begin, depth; /* on the axis that is summed. A negative depth means that there is no tile. */
    float factor;
};

FV_RULE bool fv_is_packed(const fv_product *p) { return p->left_layout.bits < 16; }

/* Whether the forward writes nothing but scaled sums. */
FV_RULE bool fv_only_scales(const fv_results *r) {
    return r->activation.kind == FV_IDENTITY && !fv_present(&r->pre) && !fv_present(&r->bias);
}

/* Even a tile of no depth has one, of zeros. */
FV_RULE int fv_stage_count(int32_t depth) {
    return depth > 0 ? (int)((uint32_t)(depth - 1) / FV_STAGE_DEPTH) + 1 : 1;
}

FV_DEVICE uint32_t fv_parts_of(uint32_t amount, uint32_t size) { return (amount + size - 1) / size; }

/* An amount in parts that are as even as can be, the larger ones first. */
struct fv_even_parts {
    uint32_t each, larger;
};

FV_DEVICE fv_even_parts fv_share_out(uint32_t amount, uint32_t parts) {
    return {amount / parts, amount % parts};
}
FV_DEVICE int fv_start_of_part(fv_even_parts s, uint32_t part) {
    return (int)(part * s.each + min(part, s.larger));
}
FV_DEVICE uint32_t fv_size_of_part(fv_even_parts s, uint32_t part) { return s.each + (part < s.larger); }

/* Tiles see a GLU's rows interleaved. This is where such a row is in memory. */
FV_DEVICE int fv_stored_row(int row, int ups) {
    return ups ? (row >> 1 & -FV_GLU_RUN) + (row & (FV_GLU_RUN - 1)) + (row & FV_GLU_RUN ? ups : 0) : row;
}

FV_DEVICE fv_slab fv_slab_of(const fv_matrix &m, const fv_layout &layout) {
    return {m.data, (layout.transposed ? m.depth_stride : m.row_stride) * (layout.bits == 16 ? 2 : 1)};
}

/* A ticket stands for `together` tiles, one after another along the left operand. */
FV_RULE int fv_tickets_across(const fv_product *p, int together) {
    return (int)fv_ceil_div(p->left_layout.rows, together * FV_LEFT_ROWS);
}

FV_RULE int fv_right_tiles(const fv_product *p) { return (int)fv_ceil_div(p->count, FV_RIGHT_ROWS); }

/* Each expert, and the window's end, can leave one span short. */
FV_RULE int64_t fv_most_spans(const fv_product *p) {
    return p->wgrad || !p->experts ? p->experts : fv_min(p->count / FV_RIGHT_ROWS + p->experts, p->count);
}

FV_RULE int64_t fv_most_tickets(const fv_product *p, int together) {
    return fv_most_spans(p) * fv_tickets_across(p, together) * (p->wgrad ? fv_right_tiles(p) : 1);
}

FV_DEVICE fv_matrix fv_right_matrix(const fv_product &p, const fv_span &span) {
    if (p.wgrad) return fv_expert_tokens(&p.right, p.ragged, span.begin, span.count);
    return {(const char *)p.right.data.data, (const uint8_t *)p.right.scales.data, p.right.data.stride[0], 1};
}

FV_DEVICE void fv_locate_operands(const fv_product &p, fv_span span, fv_tile *tile) {
    const fv_matrix left = p.wgrad ? fv_expert_tokens(&p.left, p.ragged, span.begin, span.count)
                                   : fv_expert_weights(&p.left, &p.addresses, span.expert);
    tile->left = fv_slab_of(left, p.left_layout);
    tile->scales = left.scales;
    if (fv_is_packed(&p))
        tile->right = {p.expanded + tile->begin / FV_STAGE_DEPTH * p.right_layout.advance -
                           (int64_t)p.first * FV_PANEL_ROW_BYTES,
                       FV_PANEL_ROW_BYTES};
    else
        tile->right = fv_slab_of(fv_right_matrix(p, span), p.right_layout);
}

/* The span of expert first + lane. `end` is that of the experts before `first`, and moves past these 32. */
FV_DEVICE fv_span fv_next_experts(const fv_tensor &ends, int32_t tokens, int step, int first, int32_t *end) {
    const int expert = first + fv_lane();
    int32_t own = expert < ends.shape[0] ? max(fv_stated_end(&ends, expert, tokens, step), *end) : *end;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) own = max(own, __shfl_up_sync(~0u, own, distance));
    const int32_t before = __shfl_up_sync(~0u, own, 1), begin = fv_lane() ? before : *end;
    *end = __shfl_sync(~0u, own, 31);
    return {expert, begin, own - begin};
}

/* Gives each lane the total of those before it plus `total`, which then takes in the whole warp. */
FV_DEVICE int32_t fv_take_places(int32_t count, int32_t *total) {
    const fv_sums sums = fv_warp_sums((uint32_t)count);
    const int32_t place = *total + (int32_t)sums.before;
    *total += (int32_t)sums.total;
    return place;
}

/* The window's spans. */
struct fv_list {
    fv_span *spans;
    int32_t count, last_end;
    bool shallow;
};

FV_DEVICE fv_list fv_list_of(const fv_product &p) {
    const int32_t count = p.queue->spans, last_end = p.queue->last_end;
    return {p.spans, count, last_end, p.wgrad && last_end <= count * FV_SHALLOW_DEPTH};
}

/* Which of `count` spans, or lines of tickets, has this turn. */
FV_DEVICE int fv_place_of_turn(bool from_both_ends, int turn, int count) {
    return !from_both_ends ? turn : turn % 2 ? count - 1 - turn / 2 : turn / 2;
}

/* If the last round of `total` tickets would leave half of the workers idle, each of them becomes two. Gives
 * the half that a ticket then stands for, or -1, and changes it to the one that it came from. */
FV_DEVICE int fv_half_of_ticket(int *ticket, int total, int workers) {
    const int last_round = workers && total ? (int)((uint32_t)(total - 1) % (uint32_t)workers) + 1 : 0;
    const int late = *ticket - total + (2 * last_round <= workers + 1 ? last_round : 0);
    if (late < 0) return -1;
    *ticket -= late - late / 2;
    return late % 2;
}

/* One of two shares of a tile's right rows. The second may be empty. */
FV_DEVICE void fv_halve(fv_tile *tile, int half) {
    const int first =
        min((int)tile->right_rows, tile->right_rows > 2 * FV_TILE_ROWS ? 2 * FV_TILE_ROWS : FV_TILE_ROWS);
    if (half) tile->right_row += first;
    tile->right_rows = (int16_t)(half ? tile->right_rows - first : first);
    if (tile->right_rows == 0) tile->depth = 0;
}

/* Who asks for a tile: number `member` of the `together` that share a ticket, among `workers` such teams. */
struct fv_asker {
    int together, member, workers;
    bool wants_addresses; /* of the operands */
};

/* The tile may lie past the left operand's last row. */
FV_DEVICE fv_tile fv_tile_at(const fv_product &p, const fv_list &list, int ticket, fv_asker asker) {
    const int together = asker.together;
    fv_tile tile = {};
    const int spans = list.count, across = fv_tickets_across(&p, together);
    const int down = p.wgrad ? fv_right_tiles(&p) : 1, total = spans * across * down;
    const int half = fv_half_of_ticket(&ticket, total, asker.workers);
    tile.depth = -1;
    if (ticket >= total) return tile;

    /* A line is a right tile's worth of tickets, and a band deals out those of its lines afresh. */
    const int line = fv_place_of_turn(list.shallow, ticket / across, spans * down), tallest = FV_TALLEST_BAND;
    const int group = p.wgrad ? line / down : line, place = line - (p.wgrad ? group * down : 0);
    const int top = p.wgrad ? place / tallest * tallest : list.spans[line].top;
    const int height = p.wgrad ? min(tallest, down - top) : list.spans[line].height;
    const int within = (place - top) * across + ticket % across, right = top + within % height;
    tile.span = p.wgrad ? group : right;
    const fv_span span = list.spans[tile.span];
    tile.expert = span.expert;
    tile.left_row = (within / height * together + asker.member) * FV_LEFT_ROWS;
    tile.right_row = p.wgrad ? p.first + right * FV_RIGHT_ROWS : span.begin;
    tile.right_rows =
        (int16_t)(p.wgrad ? min(p.count - right * FV_RIGHT_ROWS, (int)FV_RIGHT_ROWS) : span.count);
    tile.left_once = !p.wgrad && height == 1;
    tile.begin = p.wgrad ? span.begin : 0;
    tile.depth = p.wgrad ? span.count : p.depth;
    tile.factor = fv_load_float_or(&p.left.global_scale, span.expert, 1.0f) *
                  fv_load_float_or(&p.right.global_scale, span.expert, 1.0f);
    if (fv_is_packed(&p) && p.left.scales.dtype == FV_FLOAT8_E4M3) tile.factor *= 1 << 2 * FV_E4M3_SHORTFALL;
    if (p.wgrad && !span.count) tile.factor = 0.0f;
    tile.out = fv_expert_data(&p.results.out, &p.results.out_addresses, p.wgrad ? span.expert : 0);
    if (asker.wants_addresses) fv_locate_operands(p, span, &tile);
    if (half >= 0) fv_halve(&tile, half);
    return tile;
}

/* Whether this window zeroes the results of the tokens past the last end. */
FV_RULE bool fv_clears(const fv_product *p) { return p->first == 0 && !p->wgrad; }

FV_DEVICE void fv_clear_rows_from(const fv_tensor &t, int64_t row, int thread, int threads) {
    if (!fv_present(&t)) return;
    const int64_t row_chunks = t.shape[1] * fv_dtype_bytes(t.dtype) / FV_CHUNK_BYTES;
#pragma unroll 4
    for (int64_t i = row * row_chunks + thread; i < t.shape[0] * row_chunks; i += threads)
        ((uint4 *)t.data)[i] = make_uint4(0, 0, 0, 0);
}

FV_DEVICE void fv_clear_rows_from(const fv_results &r, int64_t row, int thread, int threads) {
    fv_clear_rows_from(r.out, row, thread, threads);
    fv_clear_rows_from(fv_present(&r.d_pre) ? r.d_pre : r.pre, row, thread, threads);
}

/* ---- The host's part: gpu.cu and gpu_prepare.cu ---- */

fv_product fv_gemm_product(const void *args);
fv_product fv_glu_backward_product(const void *args);
fv_product fv_wgrad_product(const void *args);

/* A back end's work on one window: fv_prepare_window, and then its kernel. */
typedef fv_status fv_multiply(const fv_product &p, const fv_call *call);

size_t fv_product_workspace(fv_product p);
fv_status fv_run_product(fv_product p, const fv_call *call, fv_multiply *multiply);

/* Lists the window's spans. Unless the back end's kernel does, it expands the window's rows, and in the first
 * window zeroes the rows past the last end. */
fv_status fv_prepare_window(const fv_product &p, const fv_call *call);

#define FV_GROUPED_IMPL(name, backends, product_of, multiply)                                                \
    FV_IMPL name = {                                                                                         \
        backends, NULL,                                                                                      \
        [](const void *args, const fv_device *) { return fv_product_workspace(product_of(args)); },          \
        [](const void *args, const fv_call *call) {                                                          \
            return fv_run_product(product_of(args), call, multiply);                                         \
        }}
