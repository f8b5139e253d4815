/* Sparse attention forward on Hopper. A thread block stays on its multiprocessor and draws head blocks.
 *
 * Warps     0-3    load q and tiles of 64 keys (sm90_tiles.cuh)
 *           4-11   scores and online softmax, a warpgroup for each stage, so that one's softmax runs
 *                  beside the other's product
 *           12-19  out += p * v, 256 columns for each warpgroup; they write a row while the next starts
 * Shared    q        72 KiB
 *           kv[2]   144 KiB  p replaces a tile's ninth panel, which only the scores need
 *                            out leaves through the stage of its row's last tile
 * Barriers  heads          0-3 -> 4-11, who free it
 *           stage[s].part  0-3 -> 4-11; freed by 12-19
 *           p_full[s]      4-11 -> 12-19 and the other stage's warps: p and the softmax's state are written
 * Shapes    a padded instance pads q and kv with zeros to its D, and writes only the first d_v columns.
 *           Columns past 512 take a launch of their own
 * Numerics  float32 sums in a fixed order, so a row's bits depend on that row alone. */
#include <float.h>

#include "gpu/head_sums.h"
#include "gpu/ptx/cluster.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/tile/fragment.cuh"
#include "gpu/tile/heads_map.cuh"
#include "ops/attention_forward/mass.h"
#include "ops/attention_forward/prefix.h"
#include "ops/attention_forward/sm90_mass.cuh"
#include "ops/attention_forward/sm90_tiles.cuh"
#include "ops/attention_forward/sm90_trim.cuh"
#include "ops/attention_forward/sm90_waves.cuh"
#include "rules/order.h"
#include "rules/softmax.h"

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

/* Rows of more tiles gain little from warm_row. With the mass, and keys far beyond L2, they lose. */
enum { MOST_WARMED_LAG = 20 };

/* Starting a walk takes several reads in turn, and each would wait behind the last gather. This brings them
 * all into L1 at once. It returns 0, which the caller must use. */
FV_DEVICE int32_t warm_row(const forward_params *p, int32_t token) {
    const fv_attention_inputs *in = &p->a.in;
    int thread = (int)threadIdx.x;
    const void *at = NULL;
    if (thread < 32 && fv_present(&in->indices) && 4 * thread < in->indices.shape[1])
        at = fv_id_address(&in->indices, token, 4 * thread);
    const fv_tensor *const bounds[] = {&in->lengths, &in->starts, &in->ends, &in->window_starts,
                                       &in->window_ends};
#pragma unroll
    for (int i = 0; i < 5; i++)
        if (thread == 32 * (1 + i % 3) + i && fv_present(bounds[i]))
            at = (const int32_t *)bounds[i]->data + bounds[i]->stride[0] * token * fv_id_words(bounds[i]);
    if (thread == FV_WARPGROUP - 1 && p->live) at = &p->live[token];
    return fv_uniform((int)((at ? __ldg((const uint32_t *)at) : 0) & fv_never()));
}

/* Sends the walk's tile as the thread block's n-th. Returns its note's `next`. */
template <int D, int COLUMNS>
FV_DEVICE int32_t send_tile(const forward_params *p, forward_shared *sh, fv_tile_walk *walk, uint32_t n,
                            tile_owner owner) {
    uint32_t stage = n % STAGES, use = n / STAGES;
    if (threadIdx.x == 0) sh->owner[stage][use % 2] = owner;
    const int32_t keys[2] = {walk->keys[0], walk->keys[1]};
    int32_t next = fv_take_tile(&sh->stage[stage].note[use % 2], walk, &p->a.in, &p->queue, &sh->tickets);
    if (threadIdx.x == 0) sh->next_tile[stage][use % 2] = walk->tile;
    fv_send_tile<D / FV_PANEL_COLUMNS, COLUMNS>(&sh->stage[stage], use, fv_shared_address(sh->kv[stage]),
                                                fv_key_sources(keys, &p->a.in), (int)p->a.in.q.shape[2]);
    return next;
}

template <int D, int COLUMNS>
FV_DEVICE void run_loads(const forward_params *p, forward_shared *sh) {
    const fv_attention_inputs *in = &p->a.in;
    uint32_t tiles = 0;
    for (int32_t index = (int32_t)blockIdx.x, blocks = 0, next; index != FV_NO_BLOCK;
         index = next, blocks = (int32_t)place_after(&p->rings, blocks, 1)) {
        fv_prefetch_heads(&in->q, block_at(&p->a, index));
        if (p->rings.lag <= MOST_WARMED_LAG) index += warm_row(p, block_at(&p->a, index).token);
        int32_t token = block_at(&p->a, index).token;
        int2 live = p->live ? __ldg(&p->live[token]) : make_int2(0, (int)in->indices.shape[1]);
        fv_tile_walk walk = fv_walk_start(in, token, {live.x, live.y});
        fv_await_wave(&p->queue, index, p->wave_polls);
        /* A stage falls free before q does, so q follows the first tile. */
        next = send_tile<D, COLUMNS>(p, sh, &walk, tiles++, {index, 2 * blocks});
        fv_pipe_reserve(&sh->heads, blocks);
        fv_gather_columns<0, D / FV_PANEL_COLUMNS, COLUMNS, true>(
            fv_shared_address(sh->q), fv_head_sources(&in->q, block_at(&p->a, index)), (int)in->q.shape[2]);
        fv_pipe_send(&sh->heads);
        while (next == FV_SAME_BLOCK)
            next = send_tile<D, COLUMNS>(p, sh, &walk, tiles++, {index, 2 * blocks + 1});
    }
    fv_pipe *pipe = &sh->stage[tiles % STAGES].part[0];
    if (threadIdx.x == 0) sh->owner[tiles % STAGES][tiles / STAGES % 2].index = FV_NO_BLOCK;
    fv_pipe_reserve(pipe, tiles / STAGES);
    fv_pipe_send(pipe);
    fv_pipe_post(pipe);
    fv_pipe_drain();
}

/* Waits for p of the thread block's n-th tile. For n = -1 it returns at once. */
FV_DEVICE void await_p(forward_shared *sh, uint32_t n) {
    fv_mbarrier_wait(fv_shared_address(&sh->p_full[n % STAGES]), n / STAGES % 2);
}

/* The largest of this thread's scores in row i. */
FV_DEVICE float own_top(const float (&s)[32], int i) {
    float even = s[2 * i], odd = s[2 * i + 1];
#pragma unroll
    for (int j = 1; j < 8; j++) even = fmaxf(even, s[4 * j + 2 * i]), odd = fmaxf(odd, s[4 * j + 2 * i + 1]);
    return fmaxf(even, odd);
}

/* Moves a row's maximum up if it must. Returns the factor for what has been summed so far. */
FV_DEVICE float raise_max(float *max, float own) {
    float top = fv_quad_max(own), old = *max;
    if (top > old + MAX_SLACK) *max = top;
    return fv_exp2(old - *max);
}

/* Turns row i of the scores into p, and returns this thread's sum of them. */
FV_DEVICE float exponentiate(float (&s)[32], int i, float max) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 16; j++) {
        float *p = &s[j / 2 * 4 + 2 * i + j % 2];
        sum += *p = fv_exp2(*p - max);
    }
    return sum;
}

/* The head that a lane finishes: lanes 0 and 1 of a quad take its two. */
FV_DEVICE int finished_head() { return fv_fragment_row(fv_lane() % 2); }

FV_DEVICE float of_finished_head(float2 pair) { return fv_lane() % 2 ? pair.y : pair.x; }

FV_DEVICE void write_statistic(const fv_tensor *to, fv_head_block block, float value) {
    if (fv_lane() % 4 < 2 && finished_head() < block.count)
        ((float *)to->data)[block.token * to->stride[0] + block.first + finished_head()] = value;
}

/* The sum so far and the lse of the head that this lane finishes. */
FV_DEVICE float2 sum_and_lse(float2 max, float2 sums) {
    float sum = of_finished_head(make_float2(fv_quad_sum(sums.x), fv_quad_sum(sums.y)));
    return make_float2(sum, (of_finished_head(max) + log2f(sum)) * FV_LN_2);
}

/* Writes a quad's statistics, and turns its sinks into the factors that finish its out. */
FV_DEVICE void finish_rows(const fv_attention_forward_args *a, fv_head_block block, float2 max, float2 sums,
                           float2 *finish) {
    float2 row = sum_and_lse(max, sums);
    write_statistic(&a->lse, block, fv_outer_lse(row.y, a->positive_empty));
    float *own = (float *)finish + fv_lane() % 2;
    if (fv_lane() % 4 < 2) *own = fv_output_factor(row.x, row.y, *own);
}

/* prefix_lse is written at the prefix's last tile or, if it has none, at the row's first. */
enum { PREFIX_NOT_DUE, PREFIX_ENDS, PREFIX_EMPTY };

FV_DEVICE int prefix_at(const fv_attention_forward_args *a, const fv_tile_note *note, int32_t next_tile,
                        bool first) {
    uint32_t tiles = (uint32_t)a->prefix / FV_TILE_ROWS;
    if ((uint32_t)note->tile >= tiles) return first && tiles ? PREFIX_EMPTY : PREFIX_NOT_DUE;
    return note->next == FV_SAME_BLOCK && (uint32_t)next_tile < tiles ? PREFIX_NOT_DUE : PREFIX_ENDS;
}

/* Writes a quad's max_logits, and clears its ranks for the next row. */
FV_DEVICE void finish_top(const fv_attention_forward_args *a, fv_head_block block, uint32_t *ranks) {
    __syncwarp();
    if (fv_lane() % 4 < 2) {
        if (fv_present(&a->max_logits))
            write_statistic(&a->max_logits, block, fv_rank_score(ranks[fv_lane() % 2]) * FV_LN_2);
        ranks[fv_lane() % 2] = 0;
    }
    __syncwarp();
}

template <int TYPE, int D, int EXTRA>
FV_DEVICE void run_scores(const fv_attention_forward_args *a, const mass_rings *rings, forward_shared *sh,
                          int group) {
    uint32_t thread = fv_kept(threadIdx.x % FV_WARPGROUP),
             p_offset = fv_kept(fv_fragment_offset<false>(fv_warp_in_group()));
    for (uint32_t n = group, place = group;; n += STAGES) {
        /* The shuffle hides that the stage is constant: there are no registers for addresses hoisted out of
         * here. */
        uint32_t stage = fv_uniform((int)n) & 1, use = n / STAGES, tile = fv_shared_address(sh->kv[stage]);
        fv_pipe_await(&sh->stage[stage].part[0], use);
        tile_owner owner = sh->owner[stage][use % 2];
        int32_t next = sh->stage[stage].note[use % 2].next;
        owner = {fv_uniform(owner.index), fv_uniform(owner.place)};
        next = fv_uniform(next);
        if (owner.index == FV_NO_BLOCK) return;

        float s[32], sink = 0;
        /* Only with the last head block known to be over does the parity of q's barrier name this one. */
        if (!(owner.place & 1)) await_p(sh, n - 1);
        fv_pipe_await(&sh->heads, owner.place >> 1);
        fv_start_scores<TYPE, D / FV_PANEL_COLUMNS>(s, &sh->stage[stage], use, fv_shared_address(sh->q),
                                                    tile);
        fv_head_block block = block_at(a, owner.index);
        if (next != FV_SAME_BLOCK)
            sink =
                fv_load_float_or(&a->in.sink, block.first + min(finished_head(), block.count - 1), -INFINITY);
        uint64_t live = sh->stage[stage].note[use % 2].live;
        int prefix = EXTRA != STATISTICS ? PREFIX_NOT_DUE
                                         : prefix_at(a, &sh->stage[stage].note[use % 2],
                                                     sh->next_tile[stage][use % 2], !(owner.place & 1));
        fv_wgmma_wait<0>();
        fv_wgmma_pin(s);
        if (next != FV_SAME_BLOCK && thread % 4 < 2)
            ((float *)&sh->finish[stage][thread / 4])[thread % 2] = sink;
#pragma unroll
        for (int e = 0; e < 32; e++) s[e] = __fmul_rn(s[e], a->in.scale * FV_LOG2_E);
        fv_mask_columns(s, live, -INFINITY);
        float2 top = make_float2(own_top(s, 0), own_top(s, 1));
        if (EXTRA == STATISTICS) { /* Unlike shuffles, these hold nothing up. */
            atomicMax(&sh->top[thread / 4][0], fv_score_rank(top.x));
            atomicMax(&sh->top[thread / 4][1], fv_score_rank(top.y));
        }

        await_p(sh, n - 1);
        float2 max = make_float2(-FLT_MAX, -FLT_MAX), sum = make_float2(0, 0), rescale = make_float2(1, 1);
        if (owner.place & 1) max = sh->max[thread / 4], sum = sh->sum[thread];
        if (next != FV_SAME_BLOCK) fv_pipe_release(&sh->heads);
        if (__any_sync(~0u, top.x > max.x + MAX_SLACK || top.y > max.y + MAX_SLACK))
            rescale = make_float2(raise_max(&max.x, top.x), raise_max(&max.y, top.y));
        __syncwarp(); /* every lane has read the old maximum */
        if (thread % 4 == 0) sh->max[thread / 4] = max, sh->rescale[stage][thread / 4] = rescale;
        sum = make_float2(__fmul_rn(sum.x, rescale.x), __fmul_rn(sum.y, rescale.y));
        sum.x += exponentiate(s, 0, max.x), sum.y += exponentiate(s, 1, max.y);
        fv_fragment p = fv_round_fragment<TYPE>(s);
        /* Every warp has read the panel that p replaces. */
        if constexpr (D > FV_VALUE_DIM) fv_barrier_sync(SCORE_BARRIERS + (int)stage, FV_WARPGROUP);
        fv_store_fragment<false>(tile + P_OFFSET + p_offset, p);
        sh->sum[thread] = sum;
        /* Read back, as there are no registers to keep it in. */
        if (EXTRA == MASS) __syncwarp(), max = sh->max[thread / 4];
        int2 slots = make_int2(block.token, EXTRA == MASS ? sh->stage[stage].note[use % 2].tile : 0);
        if (next != FV_SAME_BLOCK) finish_rows(a, block, max, sum, &sh->finish[stage][thread / 4]);
        if (EXTRA == STATISTICS && next != FV_SAME_BLOCK) finish_top(a, block, sh->top[thread / 4]);
        if (EXTRA == MASS && next != FV_SAME_BLOCK)
            close_row(rings, owner.place >> 1, fv_kept(thread), of_finished_head(max), sh->finish[stage],
                      finished_head() < block.count);
        fv_fence_async_shared();
        fv_arrive(&sh->p_full[stage]);
        if (prefix != PREFIX_NOT_DUE) {
            float lse = prefix == PREFIX_ENDS ? sum_and_lse(max, sum).y : -INFINITY;
            write_statistic(&a->prefix_lse, block, fv_prefix_lse(a, block.token, lse));
        }
        if (EXTRA == MASS) {
            turn_ring<TYPE>(&a->mass, rings, sh->rows, n, place, fv_kept(thread), p, max, slots,
                            owner.place >> 1);
            place = place_after(rings, place, STAGES);
        }
        if (next == FV_NO_BLOCK) return;
    }
}

FV_DEVICE void scale_rows(float (&out)[2][64], float2 factors) {
#pragma unroll
    for (int e = 0; e < 128; e++) out[e / 64][e % 64] *= e / 2 % 2 ? factors.y : factors.x;
}

/* A value warpgroup has 128 columns in each half of a tile, from this panel on. */
FV_DEVICE int value_panel(int group, int half) { return 4 * half + 2 * group; }

/* Only the parts that an instance sends. */
template <int D>
FV_DEVICE void release_half(forward_shared *sh, uint32_t stage, int half) {
#pragma unroll
    for (int part = half * PARTS / 2; part < (half + 1) * PARTS / 2; part++)
        if (fv_part_panel<PARTS, D / FV_PANEL_COLUMNS>(part) < D / FV_PANEL_COLUMNS)
            fv_pipe_release(&sh->stage[stage].part[part]);
}

/* A warpgroup puts its columns of out in the place of the values that they came from. Bulk stores take them
 * from there, and do not queue behind the next row's gathers. Frees the stage. */
template <int TYPE, int D, int HALVES>
FV_DEVICE void write_out(const forward_params *p, forward_shared *sh, uint32_t stage, int group,
                         fv_head_block block, const float (&out)[2][64]) {
    int band = fv_uniform(fv_warp_in_group());
    uint32_t tile = fv_shared_address(sh->kv[stage]);
    fv_barrier_sync(VALUE_BARRIERS + group, FV_WARPGROUP);
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
        uint32_t panels = tile + value_panel(group, h) * FV_PANEL_BYTES;
#pragma unroll
        for (int i = 0; i < 2; i++)
            fv_store_fragment<false>(panels + i * FV_PANEL_BYTES + fv_fragment_offset<false>(band),
                                     fv_round_fragment<TYPE>(out[h] + 32 * i));
        fv_fence_async_shared();
        __syncwarp();
        if (fv_elect()) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                fv_stack_store(&p->out_map,
                               {block.token, block.first + BAND_ROWS * band,
                                (value_panel(group, h) + i) * FV_PANEL_ROW_BYTES},
                               panels + i * FV_PANEL_BYTES + BAND_ROWS * band * FV_PANEL_ROW_BYTES,
                               fv_cache_policy(true));
        }
        fv_bulk_commit();
    }
    fv_bulk_wait_read<HALVES - 1>();
    __syncwarp();
    release_half<D>(sh, stage, 0);
    fv_bulk_wait_read<0>();
    __syncwarp();
    release_half<D>(sh, stage, 1);
}

/* Returns the thread block's number of tiles. */
template <int TYPE, int D, int COLUMNS>
FV_DEVICE uint32_t run_values(const forward_params *p, forward_shared *sh, int group) {
    constexpr int HALVES = D > FV_VALUE_DIM / 2 && COLUMNS != FV_SWAPPED ? 2 : 1;
    uint32_t tiles = 0, quad = fv_kept(threadIdx.x % FV_WARPGROUP / 4);
    for (int32_t index = (int32_t)blockIdx.x, next; index != FV_NO_BLOCK; index = next) {
        float out[2][64] = {};
        float2 finish = make_float2(0, 0);
        do {
            uint32_t stage = tiles % STAGES, use = tiles / STAGES, tile = fv_shared_address(sh->kv[stage]);
            await_p(sh, tiles++);
            float2 rescale = sh->rescale[stage][quad];
            next = sh->stage[stage].note[use % 2].next;
            if (__any_sync(~0u, rescale.x != 1.0f || rescale.y != 1.0f)) scale_rows(out, rescale);

            fv_wgmma_pin(out[0]);
            fv_wgmma_pin(out[1]);
            fv_wgmma_fence();
#pragma unroll
            for (int h = 0; h < 2; h++) {
#pragma unroll
                for (int k = 0; k < (h < HALVES ? 4 : 0); k++)
                    fv_wgmma<TYPE, 128, false, true>(
                        out[h], fv_descriptor_advance(fv_descriptor(tile), P_OFFSET + 32 * k),
                        fv_key_step(tile, value_panel(group, h), k), true);
                fv_wgmma_commit();
            }
            next = fv_uniform(next);
            if (next != FV_SAME_BLOCK) finish = sh->finish[stage][quad];
            fv_wgmma_wait<1>();
            if (next == FV_SAME_BLOCK) release_half<D>(sh, stage, 0);
            fv_wgmma_wait<0>();
            if (next == FV_SAME_BLOCK) release_half<D>(sh, stage, 1);
            fv_wgmma_pin(out[0]);
            fv_wgmma_pin(out[1]);
        } while (next == FV_SAME_BLOCK);

        scale_rows(out, finish);
        write_out<TYPE, D, HALVES>(p, sh, (tiles - 1) % STAGES, group, block_at(&p->a, index), out);
    }
    return tiles;
}

template <int TYPE, int D, int EXTRA, int COLUMNS>
FV_KERNEL(THREADS, 1)
attention_forward_sm90(FV_PARAMS(forward_params) p) {
    forward_shared *sh = (forward_shared *)fv_fixed_shared_memory();
    if (threadIdx.x == 0) {
        fv_pipe_init(&sh->heads, 1, false);
        for (int s = 0; s < STAGES; s++) {
            for (int part = 0; part < PARTS; part++) fv_pipe_init(&sh->stage[s].part[part], 2, part == 0);
            fv_mbarrier_init(fv_shared_address(&sh->p_full[s]), FV_WARPGROUP);
        }
    }
    if (EXTRA == STATISTICS && threadIdx.x < 2 * QUADS) sh->top[threadIdx.x / 2][threadIdx.x % 2] = 0;
    __syncthreads();

    int group = fv_uniform((int)(threadIdx.x / FV_WARPGROUP));
    if (group == 0) {
        fv_registers_release<32>();
        run_loads<D, COLUMNS>(&p, sh);
    } else if (group <= STAGES) {
        fv_registers_release<64>();
        run_scores<TYPE, D, EXTRA>(&p.a, &p.rings, sh, group - 1);
        if (EXTRA == MASS) fv_barrier_arrive(RECORDS_BARRIER, 4 * FV_WARPGROUP);
    } else {
        fv_registers_acquire<160>();
        uint32_t tiles = run_values<TYPE, D, COLUMNS>(&p, sh, group - 1 - STAGES);
        if (EXTRA != MASS) return;
        fv_barrier_sync(RECORDS_BARRIER, 4 * FV_WARPGROUP);
        empty_ring<TYPE>(&p.a.mass, &p.rings, sh->rows, tiles, group % 2);
    }
}

static const char *refusal(const void *args, const fv_device *) {
    const fv_attention_forward_args *a = (const fv_attention_forward_args *)args;
    bool faster = a->in.q.shape[2] > 128 || a->in.q.shape[1] > 32; /* than sm80 */
    return faster ? NULL : "needs D above 128, or over 32 heads";
}

static int64_t head_blocks(const fv_attention_forward_args *a) {
    return a->in.q.shape[0] * fv_blocks_per_token(a->in.q.shape[1]);
}

static bool wants_statistics(const fv_attention_forward_args *a) {
    return fv_present(&a->max_logits) || a->prefix;
}

static forward_params plan(const fv_attention_forward_args *a, const fv_device *device, fv_arena *arena) {
    int32_t grid = (int32_t)fv_min(head_blocks(a), device->processors);
    /* The queue needs a counter only where thread blocks have more than their first head block to do. */
    auto *counter = head_blocks(a) > grid ? (int32_t *)fv_arena_take(arena, sizeof(int32_t)) : NULL;
    bool rings = fv_present(&a->mass) && !wants_statistics(a);
    forward_params p = {
        *a, {counter, grid, (int32_t)head_blocks(a)}, fv_wave_polls(&a->in, device), {}, NULL};
    if (rings) p.rings = take_rings(arena, &a->in, grid);
    const fv_tensor *ids = &a->in.indices;
    if (head_blocks(a) > grid && fv_present(ids) && ids->shape[1] > 2 * FV_TILE_ROWS &&
        !fv_present(&a->in.lengths))
        p.live = (int2 *)fv_arena_take(arena, ids->shape[0] * (int64_t)sizeof(int2));
    return p;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan((const fv_attention_forward_args *)args, device, &arena);
    return arena.used;
}

typedef void (*forward_kernel)(forward_params);

template <int TYPE, int D, int COLUMNS>
static forward_kernel instance_for(const forward_params &p) {
    if (p.rings.size) return attention_forward_sm90<TYPE, D, MASS, COLUMNS>;
    if constexpr (COLUMNS == FV_EXACT)
        if (!wants_statistics(&p.a)) return attention_forward_sm90<TYPE, D, NO_EXTRA, FV_EXACT>;
    return attention_forward_sm90<TYPE, D, STATISTICS, COLUMNS>;
}

template <int TYPE>
static forward_kernel kernel_for(const forward_params &p) {
    int64_t dim = p.a.in.q.shape[2];
    if (dim <= 256) return instance_for<TYPE, 256, FV_PADDED>(p);
    if (dim <= 384) return instance_for<TYPE, 384, FV_PADDED>(p);
    if (fv_key_stage_refusal(&p.a.in, &p.a.out))
        return dim <= 512 ? instance_for<TYPE, 512, FV_PADDED>(p) : instance_for<TYPE, 576, FV_PADDED>(p);
    return dim == 512 ? instance_for<TYPE, 512, FV_EXACT>(p) : instance_for<TYPE, 576, FV_EXACT>(p);
}

static fv_status launch(forward_kernel kernel, forward_params &p, const fv_call *call) {
    const fv_attention_inputs *in = &p.a.in;
    if (p.queue.end == 0) return FV_OK;
    FV_TRY(fv_map_heads(&p.out_map, &p.a.out, 1, BAND_ROWS));
    if (p.live)
        FV_TRY(fv_launch(trim_rows, fv_ceil_div(in->q.shape[0], TRIM_THREADS / 32), TRIM_THREADS, 0, call,
                         trim_params{in->indices, in->kv.shape[0], p.live, p.queue.counter}));
    else if (p.queue.counter)
        FV_TRY(fv_gpu_zero(p.queue.counter, sizeof *p.queue.counter, call));
    return fv_launch(kernel, p.queue.first, THREADS, sizeof(forward_shared), call, p);
}

/* Gives out's columns past FV_VALUE_DIM. */
static fv_status launch_last_columns(forward_params p, const fv_call *call) {
    p.a.out.data = (uint16_t *)p.a.out.data + FV_VALUE_DIM, p.a.out.shape[2] -= FV_VALUE_DIM;
    return launch(p.a.in.q.dtype == FV_FLOAT16
                      ? attention_forward_sm90<FV_FLOAT16, 576, NO_EXTRA, FV_SWAPPED>
                      : attention_forward_sm90<FV_BFLOAT16, 576, NO_EXTRA, FV_SWAPPED>,
                  p, call);
}

static fv_status run(const void *args, const fv_call *call) {
    const auto *a = (const fv_attention_forward_args *)args;
    fv_arena arena = {call->work, 0};
    forward_params p = plan(a, &call->device, &arena);
    if (p.rings.size)
        FV_TRY(fv_gpu_zero(a->mass.data, (size_t)fv_element_count(&a->mass) * sizeof(float), call));
    if (a->out.shape[2] > FV_VALUE_DIM) FV_TRY(launch_last_columns(p, call));
    FV_TRY(launch(a->in.q.dtype == FV_FLOAT16 ? kernel_for<FV_FLOAT16>(p) : kernel_for<FV_BFLOAT16>(p), p,
                  call));
    fv_attention_mass_args mass = fv_mass_after(a);
    return fv_present(&a->mass) && !p.rings.size ? fv_gpu_mass(&mass, call) : FV_OK;
}

FV_IMPL fv_attention_forward_sm90 = {FV_BACKEND_SM90, refusal, workspace, run};
