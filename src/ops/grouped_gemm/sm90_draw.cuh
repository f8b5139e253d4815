/* The warp that draws tickets and looks up their tiles. */
#pragma once

#include "ops/grouped_gemm/gpu_finish.cuh"
#include "ops/grouped_gemm/sm90_expand.cuh"

/* Gives both blocks the cluster's next ticket from the counter, which has given it `count` before. */
FV_DEVICE int draw_ticket(const sm90_params &p, control *c, uint32_t count) {
    int ticket = 0;
    if (cluster_rank() == 0) {
        const uint32_t tiles = count + !stays_to_expand(p);
        if (tiles > 0) await(&c->wanted, ~tiles & 1);
        ticket = cluster_count() - p.expanders +
                 fv_uniform(fv_lane() == 0 ? atomicAdd(&p.product.queue->drawn, 1) : 0);
    }
    const uint32_t slot = count % RING;
    return fv_pass_ticket(cluster_rank(), ticket, &c->tickets[slot], &c->ticket[slot], count / RING & 1);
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

/* For a weight gradient that is added to, but not in pieces. */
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
    int acquired = -1;
    for (uint32_t number = first, drawn = 0;; number++) {
        fv_tile *tile = &c->tiles[number % RING];
        const int ticket = number > first || stays_to_expand(p) ? draw_ticket(p, c, drawn++)
                                                                : (int)blockIdx.x / CLUSTER - p.expanders;
        if (fv_lane() == 0)
            *tile = fv_tile_at(q, list, ticket, {CLUSTER, cluster_rank(), cluster_count(), !p.only_mapped});
        __syncwarp();
        if (q.maps && tile->depth >= 0 && tile->expert != acquired && fv_lane() == 0)
            acquire_own_maps(q, acquired = tile->expert);
        __syncwarp();
        if (q.expands_beside && tile->depth > 0) await_expansion(q, list.spans[tile->span]);
        if (fv_lane() == 0) fv_arrive(&c->ready[number % RING]);
        if (!PLAIN && number > 0 && q.results.accumulate && !p.in_pieces)
            prefetch_out(q, c->tiles[(number - 1) % RING]);
        if (tile->depth < 0) break;
    }
    if (fv_clears(&q))
        fv_clear_rows_from(q.results, list.last_end, 32 * (int)blockIdx.x + fv_lane(), 32 * (int)gridDim.x);
}
