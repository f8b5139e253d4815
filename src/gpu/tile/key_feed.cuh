/* The loading warpgroup of Hopper's attention kernels. For each head block that it draws, it copies q (and
 * dout) once, and then the rows of kv that the slots name, 64 to a tile.
 *
 * Dead slots become zeros, and a tile of dead slots is skipped. A row with no live slot sends one tile of
 * zeros, so the other warps have no special case. A tile travels in two halves, panels 0-3 and the rest, so
 * that products start before it has all landed and refilling starts before they end. */
#pragma once

#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/pipeline.cuh"
#include "rules/slots.h"

enum {
    FV_VALUE_DIM = 512,
    FV_VALUE_PANELS = FV_VALUE_DIM / FV_PANEL_COLUMNS,
    FV_HALF_PANELS = FV_VALUE_PANELS / 2,
    FV_KEY_TILE_BYTES = FV_MAX_DIM / FV_PANEL_COLUMNS * FV_PANEL_BYTES,
    FV_NO_BLOCK = -1,  /* in a note's `next`: the thread block has no more work */
    FV_SAME_BLOCK = -2 /* this head block has more tiles */
};

static inline const char *fv_key_feed_refusal(const fv_attention_inputs *in, const fv_tensor *out) {
    bool fits = (in->q.shape[2] == 512 || in->q.shape[2] == 576) && out->shape[2] == FV_VALUE_DIM;
    return fits ? NULL : "needs D 512 or 576, with d_v 512";
}

/* Comes with a tile's second half. */
struct alignas(16) fv_tile_note {
    uint64_t live; /* a bit for each slot */
    int32_t tile;  /* its slots start at 64 * tile */
    int32_t next;  /* the head block of the next tile, or one of the two values above */
};

template <int STAGES>
struct fv_key_feed {
    fv_tile_note note[STAGES];
    fv_pipe half[STAGES][2], heads;
    fv_tickets tickets;
};

/* Ticket n is head block first + n, while that is below `end`. With no counter there are no tickets. */
struct fv_block_queue {
    int32_t *counter;
    int32_t first, end;
};

template <int STAGES>
FV_DEVICE void fv_key_feed_init(fv_key_feed<STAGES> *feed, int tile_warps, int head_warps) {
    for (int s = 0; s < STAGES; s++)
        for (int h = 0; h < 2; h++) fv_pipe_init(&feed->half[s][h], tile_warps, h == 1);
    fv_pipe_init(&feed->heads, head_warps, false);
}

FV_DEVICE int32_t fv_queued_block(const fv_block_queue *queue, int32_t ticket) {
    return ticket < queue->end - queue->first ? queue->first + ticket : FV_NO_BLOCK;
}

/* Walks over a row's tiles. Lane l looks at slots l and l + 32 of each. */
struct fv_tile_walk {
    int32_t token, length, tile;
    int32_t keys[2];
    uint64_t live;
    uint2 ahead[2]; /* the ids of tile + 1, still on their way */
};

/* Unlike fv_slot_id, this needs no instruction after the load, so the warp does not stall on it. A negative
 * int32 id comes out above every key. */
FV_DEVICE void fv_walk_request(fv_tile_walk *walk, const fv_tensor *indices) {
    int words = indices->dtype == FV_INT64 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int32_t slot = (walk->tile + 1) * FV_TILE_ROWS + 32 * i + fv_lane();
        const uint32_t *id = (const uint32_t *)indices->data +
                             words * (walk->token * indices->stride[0] + slot * indices->stride[1]);
        walk->ahead[i] = make_uint2(~0u, 0);
        if (slot < walk->length) walk->ahead[i].x = __ldg(id);
        if (slot < walk->length && words == 2) walk->ahead[i].y = __ldg(id + 1);
    }
}

/* Moves to the next tile that has a live slot. Where there is none, `live` is 0. */
FV_DEVICE void fv_walk_advance(fv_tile_walk *walk, const fv_attention_inputs *in) {
    do {
#pragma unroll
        for (int i = 0; i < 2; i++)
            walk->keys[i] =
                fv_live_key((int64_t)((uint64_t)walk->ahead[i].y << 32 | walk->ahead[i].x), in->kv.shape[0]);
        walk->live =
            (uint64_t)__ballot_sync(~0u, walk->keys[1] >= 0) << 32 | __ballot_sync(~0u, walk->keys[0] >= 0);
        walk->tile++;
        fv_walk_request(walk, &in->indices);
    } while (!walk->live && (walk->tile + 1) * FV_TILE_ROWS < walk->length);
}

FV_DEVICE fv_tile_walk fv_walk_start(const fv_attention_inputs *in, int32_t token) {
    fv_tile_walk walk;
    walk.token = token;
    walk.length = fv_uniform(fv_row_length(&in->lengths, token, in->indices.shape[1]));
    walk.tile = -1;
    fv_walk_request(&walk, &in->indices);
    fv_walk_advance(&walk, in);
    return walk;
}

template <int PANELS>
FV_DEVICE void fv_send_half(fv_pipe *pipe, uint32_t use, uint32_t tile, int first_panel, const fv_tensor *kv,
                            const int32_t (&keys)[2]) {
    fv_pipe_reserve(pipe, use);
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++)
        fv_gather<PANELS>(tile + first_panel * FV_PANEL_BYTES, i,
                          (const char *)kv->data + first_panel * FV_PANEL_ROW_BYTES,
                          (uint32_t)(2 * kv->stride[0]), __shfl_sync(~0u, keys[i / 2], fv_gather_row(i % 2)));
    fv_pipe_send(pipe);
}

/* What the backward loads besides q. */
struct fv_backward_heads {
    const fv_tensor *dout, *out;
    uint32_t smem_dout;
};

template <int D, bool BACKWARD>
FV_DEVICE void fv_send_heads(fv_pipe *pipe, uint32_t use, uint32_t smem_q, const fv_tensor *q,
                             fv_backward_heads more, int32_t index) {
    fv_head_block block = fv_head_block_at(index, (int)q->shape[1]);
    fv_pipe_reserve(pipe, use);
    fv_gather_heads<D / FV_PANEL_COLUMNS>(smem_q, q, block, 0);
    if constexpr (BACKWARD) fv_gather_heads<FV_VALUE_PANELS>(more.smem_dout, more.dout, block, 0);
    fv_pipe_send(pipe);
}

/* Feeds head block `index`, and then those that it draws from the queue. */
template <int D, int STAGES, bool BACKWARD>
FV_DEVICE void fv_run_key_feed(fv_key_feed<STAGES> *feed, const fv_attention_inputs *in,
                               const fv_block_queue *queue, int32_t index, uint32_t smem_q, uint32_t smem_kv,
                               fv_backward_heads more) {
    int heads = (int)in->q.shape[1];
    for (uint32_t blocks = 0, tiles = 0; index != FV_NO_BLOCK; blocks++) {
        /* Whichever buffer falls free first is filled first: q with one stage, and a tile with two. */
        bool q_due = STAGES > 1 && blocks > 0;
        if (!q_due) fv_send_heads<D, BACKWARD>(&feed->heads, blocks, smem_q, &in->q, more, index);
        fv_tile_walk walk = fv_walk_start(in, fv_head_block_at(index, heads).token);
        fv_tile_note note;
        do {
            const int32_t keys[2] = {walk.keys[0], walk.keys[1]};
            note = {walk.live, walk.tile, FV_SAME_BLOCK};
            fv_walk_advance(&walk, in);
            if (!walk.live)
                note.next = queue->counter
                                ? fv_queued_block(queue, fv_draw_ticket(&feed->tickets, queue->counter))
                                : FV_NO_BLOCK;

            uint32_t stage = tiles % STAGES, use = tiles / STAGES, tile = smem_kv + stage * FV_KEY_TILE_BYTES;
            fv_send_half<FV_HALF_PANELS>(&feed->half[stage][0], use, tile, 0, &in->kv, keys);
            fv_send_half<D / FV_PANEL_COLUMNS - FV_HALF_PANELS>(&feed->half[stage][1], use, tile,
                                                                FV_HALF_PANELS, &in->kv, keys);
            if (threadIdx.x % FV_WARPGROUP == 0) feed->note[stage] = note;
            fv_pipe_post(&feed->half[stage][1]);
            tiles++;

            if (q_due) fv_send_heads<D, BACKWARD>(&feed->heads, blocks, smem_q, &in->q, more, index);
            q_due = false;
        } while (note.next == FV_SAME_BLOCK);

        index = note.next;
        if (index == FV_NO_BLOCK) break;
        fv_prefetch_heads(&in->q, fv_head_block_at(index, heads));
        if constexpr (BACKWARD) {
            fv_prefetch_heads(more.dout, fv_head_block_at(index, heads));
            fv_prefetch_heads(more.out, fv_head_block_at(index, heads));
        }
    }
    /* A thread may not leave while its copies are in flight. */
    fv_copy_commit();
    fv_copy_wait<0>();
}

FV_DEVICE fv_tile_note fv_read_note(const fv_tile_note *shared) {
    fv_tile_note note = *shared;
    note.next = fv_uniform(note.next);
    return note;
}

/* Starts  d (+)= heads[:, panels] * tile[:, panels]^T  over panels [FIRST, END). Panel 0 overwrites d. */
template <int TYPE, int FIRST, int END>
FV_DEVICE void fv_start_scores(float (&d)[32], uint32_t heads, uint32_t tile) {
    uint64_t a = fv_descriptor(heads), b = fv_descriptor(tile);
#pragma unroll
    for (int k = 4 * FIRST; k < 4 * END; k++) {
        uint32_t offset = k / 4 * FV_PANEL_BYTES + k % 4 * 32;
        fv_wgmma<TYPE, 64, false, false>(d, fv_descriptor_advance(a, offset),
                                         fv_descriptor_advance(b, offset), k > 0);
    }
}

/* Two warpgroups share a product with a tile's first 512 columns. Each takes 128 of each half, from here. */
FV_DEVICE int fv_share_panel(int group, int half) { return FV_HALF_PANELS * half + 2 * group; }

/* Step k of a tile's columns, from `panel` on, as the b operand of a product that sums over its keys. */
FV_DEVICE uint64_t fv_key_step(uint32_t tile, int panel, int k) {
    return fv_descriptor_advance(fv_descriptor(tile, FV_PANEL_BYTES),
                                 panel * FV_PANEL_BYTES + 16 * k * FV_PANEL_ROW_BYTES);
}
