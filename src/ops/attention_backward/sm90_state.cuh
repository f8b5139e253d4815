/* What the warpgroups of Hopper's backward share. See sm90.cu. */
#pragma once

#include "gpu/ptx/cluster.cuh"
#include "gpu/tile/fragment.cuh"
#include "gpu/tile/heads_map.cuh"
#include "gpu/tile/key_stage.cuh"
#include "ops/attention_backward/gpu_sums.cuh"
#include "ops/attention_backward/sm90_pace.cuh"

enum {
    /* A block is 64 heads of one token, or fewer of each of several. A band is a warp's 16 of them. */
    BANDS = 4,
    BAND_ROWS = FV_TILE_ROWS / BANDS,
    SPARE_ROWS = 256,
    PARTS = 2,
    /* The score warps sum dq over a tile's first part and past the values, the key warps over the rest. */
    PART_PANELS = FV_VALUE_PANELS / PARTS,
    HEAD_PARTS = 3,
    STAGING_GAP = 64, /* see sm90_adders.cuh */
    PREFETCH = 1,
    AMONG_SCORES,
    SLOT_FULL,
    SLOT_FREE = SLOT_FULL + 2
};

/* q and dout are replaced a part at a time, as the key warps leave it. The next row waits for the last part,
 * so that is the smallest. */
FV_RULE constexpr int head_part_start(int part) { return part == 0 ? 0 : part == 1 ? 4 : part == 2 ? 7 : 9; }

/* Columns of dq in one product. Four warpgroups start with too few registers for ptxas to take 256. */
template <bool REPEATABLE>
constexpr int DQ_WIDTH = REPEATABLE ? 128 : 256;

/* From ds to p, which takes the tile's last panel once the score warps have read that. */
constexpr uint32_t P_OFFSET = (uint32_t)-FV_PANEL_BYTES;

struct backward_params {
    fv_heads_map q_map, dout_map, out_map;
    fv_attention_backward_args a;
    fv_gradient_sums sums;
    fv_block_queue queue;
    pace_params pace;
    int32_t cluster;          /* 2 if the thread blocks have partners, or else 1 */
    int32_t band_shift;       /* a token has 2 to this power bands */
    int32_t list_room;        /* for the entries of a token */
    int64_t vectors_to_clear; /* of the sums, by the kernel that lists */
    /* Each may be NULL. */
    float *mass;           /* if this kernel makes it */
    int32_t *list_lengths; /* for each block; see sm90_lists.cuh */
    uint32_t *large_pairs; /* a tile's room for each thread block; see sm90_fixed_adds.cuh */
    int32_t *nonfinite;    /* see sm90_finite.cuh */
    fv_word *tally;        /* see sm90_prefetch.cuh */
    int32_t *laps;         /* for each key, the last in which its sums were asked for */
};

/* p and ds carry the boost, and ds the softmax scale. So do the sums of them. */
struct alignas(8) head_terms {
    float offset; /* p = 2^(scaled score - offset) */
    float delta;  /* ds = p * (scale * dp - delta) */
};

/* As a place in a row: none that has a mass. Places in a list count from LISTED_PLACE. */
enum { NO_MASS = -1, LISTED_PLACE = 1 << 30 };

/* A tile is shared if the partner has the same one, and the two add it as one. */
enum { OWN_TILE, SHARED_TILE, EMPTY_TILE, TILE_KINDS = 4 };

/* A tile of the thread block, in slot n % 2 for its n-th. */
struct alignas(16) tile_order {
    /* A test of each key would hold the adds up, and so would many adds to one row. So a dead slot names one
     * of the SPARE_ROWS before the sums, which nothing reads. */
    int32_t keys[FV_TILE_ROWS];
    float scales[FV_TILE_ROWS]; /* of repeatable sums */
    uint64_t live, live_in[BANDS];
    int32_t next; /* FV_SAME_BLOCK, or after a row's last tile the next block or FV_NO_BLOCK */
    int32_t kind;
    int32_t last_key; /* tells the pool */
    uint32_t nth;     /* of the row's tiles */
    int32_t lap;      /* of the timetable */
    float slack;      /* from the warp that prefetches; see sm90_pace.cuh */
    int32_t first_place;
    fv_pipe pipe;
    uint64_t ready;
};

struct backward_shared {
    char q[FV_KEY_TILE_BYTES];
    char dout[FV_VALUE_PANELS * FV_PANEL_BYTES];
    char kv[FV_KEY_TILE_BYTES];
    char ds[FV_PANEL_BYTES]; /* [heads][keys], like p */
    char strips[FV_PANEL_BYTES + STAGING_GAP];
    head_terms terms[FV_TILE_ROWS];
    float2 shares[FV_TILE_ROWS]; /* of the keys and of the sink */
    float residual[FV_TILE_ROWS];
    tile_order order[2];
    fv_pipe heads[HEAD_PARTS], part[PARTS];
    /* By turns: a second sweep of one tile can end before the key warps have seen the first end. */
    uint64_t swept[2];
    uint64_t traded[2];  /* see sm90_shared_adds.cuh */
    fv_pipe ticket_pipe; /* see sm90_tickets.cuh */
    int32_t ticket;
    int32_t repeats;                  /* whether two neighbouring slots of the row have one key */
    int32_t votes[BANDS];             /* see sm90_mend.cuh */
    int32_t adding;                   /* the order whose strips the adders get next */
    alignas(16) double excess[BANDS]; /* see must_mend */
};
static_assert(sizeof(backward_shared) <= 227 * 1024, "more shared memory than Hopper has");

/* A buffer's address for wgmma, which is a constant. */
#define OPERAND(buffer) fv_operand_address(offsetof(backward_shared, buffer))

/* After reads whose values are not used yet. They can wait in the memory queue for longer than the copy
 * takes. */
FV_DEVICE void release_for_bulk_copy(fv_pipe *pipe) {
    fv_fence_async_shared();
    fv_pipe_release(pipe);
}

FV_DEVICE int own_rank(const backward_params *p) { return (int)blockIdx.x & (p->cluster - 1); }

FV_RULE int tokens_per_block(const backward_params *p) { return (int)fv_max(BANDS >> p->band_shift, 1); }

/* Whether partners have the two halves of a token's heads, and so share every tile. */
FV_RULE bool partners_split_token(const backward_params *p) {
    return p->cluster > 1 && 1 << p->band_shift > BANDS;
}

/* Of the kernels for shared blocks and for single tokens, the values decide which run. */
FV_DEVICE bool is_idle(const backward_params *p) {
    return fv_round_is_idle(&p->sums.keys) || (p->nonfinite && *p->nonfinite == (tokens_per_block(p) > 1));
}

/* The token and first head of a block's band, whether or not the call has them. */
FV_DEVICE fv_head_block band_start(const backward_params *p, int32_t index, int band) {
    uint32_t n = (uint32_t)index * BANDS + band;
    int32_t token = (int32_t)(n >> p->band_shift);
    return {token, (int32_t)(n - (token << p->band_shift)) * BAND_ROWS, BAND_ROWS};
}

/* One that has no heads still names a row that exists. */
FV_DEVICE fv_head_block band_at(const backward_params *p, int32_t index, int band) {
    fv_head_block start = band_start(p, index, band);
    int32_t left = (int32_t)p->a.in.q.shape[1] - start.first;
    if (start.token >= (int32_t)p->a.in.q.shape[0] || left <= 0) return {0, 0, 0};
    return {start.token, start.first, min(left, start.count)};
}

/* The row of a band that stands in for this one, if that is past its last. */
FV_DEVICE int present_row(fv_head_block band, int row) { return row < band.count ? row : 0; }

/* Waits for the score warps to end a sweep over the row's tiles. Says whether another must follow: that is
 * when delta's error takes too large a share of a token's dkv. A second sweep is always the last. */
FV_DEVICE bool must_mend(const backward_params *p, backward_shared *sh, uint32_t sweep, bool mending) {
    fv_mbarrier_wait(fv_shared_address(&sh->swept[sweep % 2]), sweep / 2 % 2);
    if (mending) return false;
    /* A lane sums the bands of one token, with no shuffle to wait for. */
    double excess = 0;
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        double own = sh->excess[band];
        if ((band ^ fv_lane() % BANDS) >> p->band_shift == 0) excess += own;
    }
    return __any_sync(~0u, excess > 0);
}
