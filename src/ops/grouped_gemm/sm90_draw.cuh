/* The warp that draws tickets and looks up their tiles. */
#pragma once

#include "ops/grouped_gemm/gpu_finish.cuh"
#include "ops/grouped_gemm/sm90_expand.cuh"

/* The tickets that a cluster has drawn and not yet used. */
struct hand {
    int next, end;
};

/* With more, more clusters at once would wait for operands to come from memory. */
enum { LARGEST_HAND = 2 };

/* Tickets in a row mostly have one left tile. Hands shrink towards the end, and even one of the deepest tiles
 * is only a third of a cluster's share. */
FV_DEVICE int hand_size(const sm90_params &p, const fv_list &list) {
    const fv_product &q = p.product;
    if (!keeps_left(p) || !list.shallow || !list.last_end) return 1;
    const float clusters = (float)cluster_count(),
                per_span = (float)(fv_tickets_across(&q, CLUSTER) * fv_right_tiles(&q));
    const float left = per_span * (float)list.count - clusters - (float)*(volatile int32_t *)&q.queue->drawn;
    const float deepest = per_span * __fdividef((float)list.last_end, (float)list.spans[0].count);
    return max(min((int)__fdividef(fminf(left, deepest), 3.0f * clusters), (int)LARGEST_HAND), 1);
}

/* Gives both blocks the cluster's next ticket from the counter, which has given it `count` before. */
FV_DEVICE int draw_ticket(const sm90_params &p, const fv_list &list, control *c, uint32_t count, hand *h) {
    if (cluster_rank() == 0) {
        const int size = h->next == h->end ? fv_uniform(hand_size(p, list)) : 0;
        const uint32_t tiles = count + !stays_to_expand(p);
        if (tiles > 0) await(&c->wanted, ~tiles & 1);
        if (size) {
            const int drawn = fv_uniform(fv_lane() == 0 ? atomicAdd(&p.product.queue->drawn, size) : 0);
            h->next = cluster_count() - p.expanders + drawn;
            h->end = h->next + size;
        }
    }
    const uint32_t slot = count % RING;
    return fv_pass_ticket(cluster_rank(), h->next++, &c->tickets[slot], &c->ticket[slot], count / RING & 1);
}

/* A kernel's code comes from device memory, and the first tile would wait for each warp's in turn. So while
 * it is looked up, the other warps go through a tile that lies past the left operand. */
FV_DEVICE void rehearse(const fv_product &q, control *c) {
    fv_tile tile = {};
    tile.span = -1, tile.factor = 1.0f;
    tile.left_row = (int32_t)fv_round_up(q.left_layout.rows, FV_LEFT_ROWS);
    tile.right_row = q.first, tile.right_rows = (int16_t)min(q.count, (int)FV_RIGHT_ROWS);
    c->tiles[0] = tile;
    fv_arrive(&c->ready[0]);
}

/* For a weight gradient that is added to. */
FV_DEVICE void prefetch_out(const fv_product &q, const fv_tile &tile) {
    const fv_tensor &out = q.results.out;
    const fv_area area = fv_area_of(q, tile, 0, 0);
    const int size = fv_dtype_bytes(out.dtype),
              rows = min(area.rows, q.flipped ? (int)FV_RIGHT_ROWS : (int)FV_LEFT_ROWS),
              columns = min(area.columns, q.flipped ? (int)FV_LEFT_ROWS : (int)FV_RIGHT_ROWS);
#pragma unroll 1
    for (int row = fv_lane(); row < rows && columns > 0; row += 32)
        fv_bulk_prefetch(tile.out + size * ((area.row + row) * out.stride[1] + area.column), size * columns);
}

/* A tile is drawn when the one before it is near its end, which is the time to prefetch for that one's
 * epilogue. The first tickets of the clusters that do not stay to expand need no counter. */
template <bool PLAIN>
FV_DEVICE void draw_tiles(const sm90_params &p, control *c) {
    const fv_product &q = p.product;
    /* Beside an expansion, the rehearsal would wait longer for its code than the first tile for its rows. */
    const uint32_t first = PLAIN && !q.expands_beside;
    if (first && fv_lane() == 0) rehearse(q, c);
    fv_await_previous_kernel();
    const fv_list list = fv_list_of(q);
    hand h = {};
    for (uint32_t number = first, drawn = 0;; number++) {
        fv_tile *tile = &c->tiles[number % RING];
        const int ticket = number > first || stays_to_expand(p) ? draw_ticket(p, list, c, drawn++, &h)
                                                                : (int)blockIdx.x / CLUSTER - p.expanders;
        if (fv_lane() == 0)
            *tile = fv_tile_at(q, list, ticket, {CLUSTER, cluster_rank(), cluster_count(), !p.only_mapped});
        __syncwarp();
        if (q.expands_beside && tile->depth > 0) await_expansion(q, list.spans[tile->span]);
        if (fv_lane() == 0) fv_arrive(&c->ready[number % RING]);
        if (!PLAIN && number > 0 && q.results.accumulate) prefetch_out(q, c->tiles[(number - 1) % RING]);
        if (tile->depth < 0) break;
    }
    if (fv_clears(&q))
        fv_clear_rows_from(q.results, list.last_end, 32 * (int)blockIdx.x + fv_lane(), 32 * (int)gridDim.x);
}
