/* What the warpgroups of Hopper's forward share. See sm90.cu. */
#pragma once

#include "gpu/ptx/cluster.cuh"
#include "gpu/tile/fragment.cuh"
#include "gpu/tile/heads_map.cuh"
#include "ops/attention_forward/sm90_mass.cuh"
#include "ops/attention_forward/sm90_tiles.cuh"

enum {
    THREADS = 5 * FV_WARPGROUP,
    STAGES = 2,
    PARTS = 4,

    P_OFFSET = FV_VALUE_PANELS * FV_PANEL_BYTES,
    SCORE_BARRIERS = FV_TICKET_BARRIER + 1,
    RECORDS_BARRIER = SCORE_BARRIERS + STAGES,
    VALUE_BARRIERS = RECORDS_BARRIER + 1,
    BAND_ROWS = 16 /* a warp's heads */
};

/* What an instance gives besides out and lse. The score warps have no registers to spare for the unused. */
enum { NO_EXTRA, STATISTICS, MASS };

/* A row keeps its old maximum until a score passes it by this many powers of two. Then out is seldom
 * rescaled, and p still fits float16. */
#define MAX_SLACK 8.0f

/* Comes with a tile, for the score warps, which see only every other one. */
struct alignas(8) tile_owner {
    int32_t index; /* the head block; FV_NO_BLOCK where no tile follows */
    int32_t place; /* twice the head block's place in the ring, or its number, plus 1 after the first tile */
};

struct forward_shared {
    char q[FV_KEY_TILE_BYTES];
    char kv[STAGES][FV_KEY_TILE_BYTES];
    /* The softmax so far, handed from one score warpgroup to the other. max is in powers of two. */
    float2 max[QUADS], sum[FV_WARPGROUP];
    uint32_t top[QUADS][2];        /* the rank of the largest score so far, for max_logits */
    float2 rescale[STAGES][QUADS]; /* for out, before the tile is added */
    float2 finish[STAGES][QUADS];  /* for out, after the row's last tile; the sinks wait here first */
    fv_key_stage<PARTS> stage[STAGES];
    tile_owner owner[STAGES][2];
    int32_t next_tile[STAGES][2]; /* where the head block has one */
    fv_pipe heads;
    uint64_t p_full[STAGES];
    fv_tickets tickets;
    ring_rows rows;
};
static_assert(sizeof(forward_shared) <= 227 * 1024, "more shared memory than Hopper has");

struct forward_params {
    fv_attention_forward_args a;
    fv_block_queue queue;
    int32_t wave_polls;
    mass_rings rings;
    int2 *live; /* each row's first live slot, and the one past its last; NULL unless the rows are trimmed */
    fv_heads_map out_map;
};

FV_DEVICE fv_head_block block_at(const fv_attention_forward_args *a, int32_t index) {
    return fv_head_block_at(index, (int)a->in.q.shape[1]);
}

/* Waits for p of the thread block's n-th tile. For n = -1 it returns at once. */
FV_DEVICE void await_p(forward_shared *sh, uint32_t n) {
    fv_mbarrier_wait(fv_shared_address(&sh->p_full[n % STAGES]), n / STAGES % 2);
}
