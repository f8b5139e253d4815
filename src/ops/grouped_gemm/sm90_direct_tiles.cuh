/* The order of the direct kernel's tiles. A line is as many tickets as it takes to cross the left operand 256
 * rows at a time, and an expert has one for each 256 of its right rows. The experts with the longest tiles go
 * first, so that short ones fill the gaps at the end. */
#pragma once

#include "ops/grouped_gemm/sm90_direct.cuh"

template <int KIND>
FV_DEVICE uint32_t lines_of(const direct_params &p, int32_t tokens) {
    return fv_parts_of(KIND == WGRAD ? p.right_rows : tokens, FV_RIGHT_ROWS);
}

/* Orders the experts, and tells how many lines each has. */
template <int KIND>
struct expert_key {
    static constexpr int LINE_BITS = 24;
    uint32_t bits;

    __device__ static expert_key of(int32_t tokens) {
        if (KIND == WGRAD || !tokens) return {(uint32_t)tokens};
        const uint32_t lines = fv_parts_of(tokens, FV_RIGHT_ROWS);
        return {fv_parts_of(tokens, lines * TOKEN_STEP) << LINE_BITS | lines};
    }
    __device__ uint32_t lines(const direct_params &p) const {
        return KIND == WGRAD ? lines_of<KIND>(p, 0) : bits % (1u << LINE_BITS);
    }
};

/* For the warps that multiply, of which each has 32 experts. */
template <int KIND>
FV_DEVICE void list_experts(const direct_params &p, int warp) {
    direct_shared *s = shared();
    const int experts = (int)p.ends.shape[0], own = (int)threadIdx.x;
    if (32 * warp >= experts) return;
    expert_key<KIND> *keys = (expert_key<KIND> *)(s->buffer + ring_bytes(KIND));
    fv_span span = {};
    int32_t end = 0;
#pragma unroll 1
    for (int first = 0; first <= 32 * warp; first += 32)
        span = fv_next_experts(p.ends, KIND == WGRAD ? p.depth : p.right_rows, 1, first, &end);
    const expert_key<KIND> key = expert_key<KIND>::of(span.count);
    keys[own] = key;
    s->bounds[own + 1] = span.begin + span.count;
    fv_barrier_sync(WORKERS_BARRIER, 32 * (int)fv_parts_of(experts, 32));

    uint32_t before = 0, all = 0, largest = 0;
#pragma unroll 4
    for (int other = 0; other < experts; other++) {
        const uint32_t lines = keys[other].lines(p);
        all += lines, largest = max(largest, keys[other].bits);
        if (keys[other].bits + (other < own) > key.bits) before += lines;
    }
    s->first_lines[own] = (int32_t)before;
    if (own) return;
    s->bounds[0] = 0, s->lines = (int32_t)all;
    /* With few tokens an expert, long tiles wait for the tensor cores and short ones for memory. A weight
     * gradient's are all alike if its largest expert is near the mean. */
    const uint32_t tokens = (uint32_t)s->bounds[experts];
    s->mixes = tokens <= (uint32_t)experts * FV_SHALLOW_DEPTH &&
               (KIND != WGRAD || 4 * largest * experts > 5 * tokens);
}

FV_DEVICE int32_t tokens_of(int expert) { return shared()->bounds[expert + 1] - shared()->bounds[expert]; }

FV_DEVICE int32_t last_end(const direct_params &p) { return shared()->bounds[p.ends.shape[0]]; }

enum { FEW_ROUNDS = 4 };

/* Lines that are mixed come from both ends of the list. A product of tokens has few tiles, and keeps the
 * shortest for its last round, or for half of it. */
template <int KIND>
FV_DEVICE int line_of_turn(int turn, uint32_t across) {
    const int lines = shared()->lines, clusters = cluster_count();
    const int late = KIND == WGRAD                                 ? 0
                     : lines * (int)across > FEW_ROUNDS * clusters ? clusters / 2
                                                                   : clusters;
    const int mixed = lines - (int)fv_parts_of(late, across);
    return fv_place_of_turn(shared()->mixes && turn < mixed, turn, mixed);
}

template <int KIND>
FV_DEVICE int expert_of_line(const direct_params &p, int line) {
#pragma unroll 1
    for (int first = 0;; first += 32) {
        const int own = min(first + fv_lane(), (int)p.ends.shape[0] - 1);
        const uint32_t found = __ballot_sync(~0u, (uint32_t)(line - shared()->first_lines[own]) <
                                                      lines_of<KIND>(p, tokens_of(own)));
        if (found) return first + __ffs((int)found) - 1;
    }
}

/* The right rows of a ticket. */
struct right_part {
    int32_t first, rows;
};

/* Part `index` of `count` that are as even as whole steps allow. */
FV_DEVICE right_part even_part(right_part whole, uint32_t step, uint32_t count, uint32_t index) {
    const fv_even_parts steps = fv_share_out(fv_parts_of(whole.rows, step), count);
    const int32_t skipped = (int32_t)(step * fv_start_of_part(steps, index));
    return {whole.first + skipped,
            min(whole.rows - skipped, (int32_t)(step * fv_size_of_part(steps, index)))};
}

/* A weight gradient is written faster in long runs of its rows, so its bands are as tall as L2 allows. */
template <int KIND>
FV_DEVICE uint32_t tallest_band(int32_t depth) {
    return KIND == WGRAD && depth <= 2 * FV_SHALLOW_DEPTH ? 4 * FV_TALLEST_BAND : FV_TALLEST_BAND;
}

/* For a whole warp. */
template <int KIND>
FV_DEVICE direct_tile tile_at(const direct_params &p, int ticket) {
    constexpr int STEP = width_step(KIND);
    const uint32_t across = fv_parts_of(p.left_rows, CLUSTER * FV_LEFT_ROWS);
    const int total = shared()->lines * (int)across;
    const int half = fv_half_of_ticket(&ticket, total, cluster_count());
    direct_tile tile = {};
    tile.depth = -1;
    if (ticket >= total) return tile;

    const int line = line_of_turn<KIND>((int)(ticket / across), across);
    tile.expert = expert_of_line<KIND>(p, line);
    const int32_t begin = shared()->bounds[tile.expert], tokens = tokens_of(tile.expert);
    tile.begin = KIND == WGRAD ? begin : 0;
    tile.depth = KIND == WGRAD ? tokens : p.depth;

    /* Two tiles of tokens share their weights if that leaves these one reader, or two if they are the larger
     * operand. */
    const uint32_t lines = lines_of<KIND>(p, tokens);
    tile.shares_left = KIND != WGRAD && (lines == 2 || (lines == 4 && across >= FV_TALLEST_BAND));
    const uint32_t rights = lines >> tile.shares_left, lefts = across << tile.shares_left;
    const uint32_t place = (line - shared()->first_lines[tile.expert]) * across + ticket % across;
    const uint32_t band = tallest_band<KIND>(tile.depth), top = place / (band * lefts) * band,
                   within = place - top * lefts;
    const uint32_t height = min(rights - top, band), right = top + within % height;
    tile.left_row = (int32_t)(within / height) * (CLUSTER * FV_LEFT_ROWS >> tile.shares_left);
    /* In a single round, nothing has to outlast the weights in L2. */
    tile.left_once = KIND != WGRAD && rights == 1 && total > cluster_count();
    right_part part = {(int32_t)right * FV_RIGHT_ROWS,
                       min(p.right_rows - (int32_t)right * FV_RIGHT_ROWS, (int)FV_RIGHT_ROWS)};
    if (KIND != WGRAD) part = even_part({begin, tokens}, STEP << tile.shares_left, rights, right);

    if (half >= 0 && tile.shares_left)
        part = even_part(part, CLUSTER * STEP, 2, half), tile.left_once = false;
    else if (half >= 0)
        tile.left_row += half * FV_LEFT_ROWS, tile.shares_left = true;
    const int width = max(STEP * (int)fv_parts_of(part.rows, STEP << tile.shares_left), (int)FV_TILE_ROWS);
    const int skipped = tile.shares_left ? cluster_rank() * width : 0;
    if (!tile.shares_left) tile.left_row += cluster_rank() * FV_LEFT_ROWS;
    tile.right_row = part.first + skipped;
    tile.right_rows = (int16_t)min(max(part.rows - skipped, 0), width);
    tile.width = (int16_t)width;
    return tile;
}

/* A cluster's first ticket needs no counter, and so no wait for the kernel that zeroes it. */
template <int KIND>
FV_DEVICE void draw_tiles(const direct_params &p) {
    direct_shared *s = shared();
    int ticket = (int)blockIdx.x / CLUSTER;
#pragma unroll 1
    for (uint32_t number = 0;; number++) {
        const uint32_t slot = number % RING;
        const direct_tile tile = tile_at<KIND>(p, ticket);
        if (fv_lane() == 0) s->tiles[slot] = tile, fv_arrive(&s->ready[slot]);
        if (number == 0) fv_await_previous_kernel();
        if (tile.depth < 0) return;
        if (cluster_rank() == 0) {
            __syncwarp();
            await(&s->wanted, number & 1);
            ticket = cluster_count() + fv_uniform(fv_lane() == 0 ? atomicAdd(p.drawn, 1) : 0);
        }
        ticket =
            fv_pass_ticket(cluster_rank(), ticket, &s->tickets[slot], &s->ticket[slot], number / RING & 1);
    }
}
