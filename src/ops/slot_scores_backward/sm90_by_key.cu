/* Hopper's pass by key: dk from the records of sm90_records.cuh. A block stays on its multiprocessor and
 * draws items. An item is a run of groups, a range of keys and a slice of their columns, whose sums stay in
 * shared memory until its end. A step is up to 128 records of one group, so its keys all differ.
 *
 * Warps     0-3    each loads the steps of one warpgroup
 *           4-19   four warpgroups take steps in turn. Each makes its addends, as the product of the records'
 *                  bits and the weighted q, and adds them when the one before it has finished.
 * Shared    sums   176 KiB
 *           stages  48 KiB  a slice of weighted q, and a step's records
 * Barriers  pipe[s]      a loader -> its warpgroup, who frees it
 *           named 2-5    a warpgroup -> the next: the sums are yours
 *           named 6      4-19, around the adds into global memory
 * Numerics  float32 sums in the order of the groups. Repeatable ones also take the items in order. */
#include "gpu/ptx/tensor_map.cuh"
#include "gpu/select/team.cuh"
#include "gpu/tile/pipeline.cuh"
#include "ops/slot_scores_backward/sm90_records.cuh"

enum {
    ADDERS = 4,
    ADDER_THREADS = ADDERS * FV_WARPGROUP,
    THREADS = FV_WARPGROUP + ADDER_THREADS,
    STAGES = 2 * ADDERS,
    WARP_RECORDS = 16,
    STEP_RECORDS = 2 * FV_TILE_ROWS,
    SUMS_BARRIERS = FV_TICKET_BARRIER + 1,
    ITEM_BARRIER = SUMS_BARRIERS + ADDERS,
    ROW_CHUNKS = SLICE_COLUMNS / 4
};

/* In place of a count of records. Each comes to all warpgroups, and the one whose turn it is gets LAST_TURN.
 */
enum { ITEM_ENDS = 0, NO_MORE = -1, LAST_TURN = -2 };

struct alignas(16) step_note {
    int32_t count;
    int32_t target; /* of an item that ends: (copy * ranges + range) * SLICES + slice */
    int32_t turn;   /* and how many items with that target come before it */
};

struct key_shared {
    char weighted_q[STAGES][SLICE_BYTES];
    key_record records[STAGES][STEP_RECORDS];
    float4 sums[(RANGE_KEYS + WARP_RECORDS) * ROW_CHUNKS]; /* the spare rows take stale records' addends */
    step_note notes[STAGES];
    fv_pipe pipes[STAGES];
    fv_tickets tickets;
};
static_assert(sizeof(key_shared) <= 227 * 1024, "more shared memory than Hopper has");

struct key_params {
    record_batch batch;
    slice_sums sums;
};

/* The groups in an item. More of them make the adds at an item's end rarer, and fewer let the blocks end
 * closer together. The most keep what the running items read within L2. */
FV_DEVICE int item_groups(const batch_summary *s) {
    constexpr float VISIT_CYCLES = 100, RECORD_CYCLES = 2, ITEM_CYCLES = 8000;
    float share = (float)SLICES / (float)gridDim.x, visits = (float)s->visits * share;
    float cycles = visits * VISIT_CYCLES + (float)s->records * share * RECORD_CYCLES;
    return (int)fminf(fmaxf(visits / sqrtf(1 + cycles / (2 * ITEM_CYCLES)), 4), 1024);
}

/* For one lane of the step's loader, once the whole warp has waited for the stage: a lone lane would spin.
 * Returns the barrier that the step's bytes count on. */
FV_DEVICE uint32_t open_step(key_shared *sh, uint32_t step, step_note note) {
    sh->notes[step % STAGES] = note;
    return fv_shared_address(&sh->pipes[step % STAGES].full);
}

FV_DEVICE void reserve_step(key_shared *sh, uint32_t step) {
    fv_pipe_reserve(&sh->pipes[step % STAGES], step / STAGES);
    __syncwarp();
}

/* This loader's first step from `step` on. */
FV_DEVICE uint32_t own_step(uint32_t step) { return step + (threadIdx.x / 32 - step) % ADDERS; }

FV_DEVICE int2 read_bounds(const record_batch *b, int range, int group, int end) {
    const int32_t *start = b->starts + (int64_t)range * b->groups + group;
    return group < end ? make_int2(__ldg(start), __ldg(start + b->groups)) : make_int2(0, 0);
}

/* Sends an item's steps from `step` on, and returns the one after. A lane looks at one group of every 32. */
FV_DEVICE uint32_t send_item(const record_batch *b, key_shared *sh, uint32_t step, int range, int slice,
                             int first, int end) {
    int2 next = read_bounds(b, range, first + fv_lane(), end);
    for (; first < end; first += 32) {
        int group = first + fv_lane(), start = next.x, count = next.y - next.x;
        next = read_bounds(b, range, group + 32, end);
        uint32_t own = (uint32_t)(count + STEP_RECORDS - 1) / STEP_RECORDS;
        fv_sums steps = fv_warp_sums(own);
        for (uint32_t n = own_step(step) - step; n < steps.total; n += ADDERS) {
            reserve_step(sh, step + n);
            if (n - steps.before < own) {
                int done = (int)(n - steps.before) * STEP_RECORDS, now = min(count - done, (int)STEP_RECORDS);
                uint32_t stage = (step + n) % STAGES, bytes = now * sizeof(key_record);
                uint32_t full = open_step(sh, step + n, {now});
                fv_mbarrier_arrive_expect(full, SLICE_BYTES + bytes);
                fv_bulk_load(fv_shared_address(sh->records[stage]),
                             b->records + (int64_t)group * b->capacity + start + done, bytes, full);
                fv_bulk_load(fv_shared_address(sh->weighted_q[stage]),
                             b->weighted_q + ((int64_t)group * SLICES + slice) * SLICE_BYTES, SLICE_BYTES,
                             full);
            }
            __syncwarp();
        }
        step += steps.total;
    }
    return step;
}

FV_DEVICE void send_note(key_shared *sh, uint32_t step, step_note note) {
    reserve_step(sh, own_step(step));
    if (fv_lane() == 0) fv_mbarrier_arrive(open_step(sh, own_step(step), note));
    __syncwarp();
}

/* Items go by groups first, so that the running ones share their weighted q. */
FV_DEVICE void run_loads(const key_params *p, key_shared *sh) {
    const record_batch *b = &p->batch;
    int groups = item_groups(b->summary), first_range = b->ranges - b->summary->ranges.before_end;
    int width = max(b->summary->ranges.end - first_range, 0) * SLICES;
    uint32_t step = 0;
    while (
        width) { /* Even the first ticket is drawn, so that no item waits for a block that has not started. */
        int ticket = fv_draw_ticket(&sh->tickets, &b->summary->tickets);
        if (ticket / width * groups >= b->groups) break;
        int run = ticket / width, range = first_range + ticket % width / SLICES, slice = ticket % SLICES;
        span visits = *visitors(b, range);
        int earliest = b->groups - visits.before_end;
        int first = max(run * groups, earliest), end = min((run + 1) * groups, visits.end);
        if (first >= end) continue;
        step = send_item(b, sh, step, range, slice, first, end);
        int before = run - earliest / groups, copies = p->sums.copies;
        send_note(sh, step,
                  {ITEM_ENDS, (before % copies * b->ranges + range) * SLICES + slice, before / copies});
        step += ADDERS;
    }
    send_note(sh, step, {own_step(step) == step ? LAST_TURN : NO_MORE});
}

/* What an adding thread keeps in registers. */
struct adder_thread {
    uint32_t record;    /* its first in a tile; the second is 8 on. Each warpgroup starts at another warp */
    uint32_t shifts[2]; /* bring its bits of each product step to 13 and 14 of each half of a word */
    uint32_t chunk;     /* its first in a row of sums, in bytes */
    uint32_t quad;      /* which spare rows it has */
};

/* A thread's two records of a tile, and their product. */
template <int TOKENS>
struct tile_share {
    key_record records[2];
    float products[TOKENS][SLICE_COLUMNS / 2];
};

template <int TYPE, int TOKENS>
FV_DEVICE tile_share<TOKENS> multiply(const adder_thread &t, const key_record (&records)[2],
                                      uint32_t weighted_q) {
    tile_share<TOKENS> s;
    s.records[0] = records[0], s.records[1] = records[1];
    fv_fragment bits;
#pragma unroll
    for (int e = 0; e < 16; e++) {
        uint32_t word = s.records[e % 2].halves[e / 8].positive;
        bits.step[e / 4][e % 4] = __funnelshift_l(word, word, t.shifts[e / 4 % 2]) & 0x20002000u << e / 2 % 2;
    }
    fv_wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int k = i % 2 * 2 + i / 2;
        fv_wgmma_from_registers<TYPE, SLICE_COLUMNS, false>(
            s.products[i % TOKENS], bits.step[k], fv_descriptor_advance(fv_descriptor(weighted_q), 32 * k),
            i >= TOKENS);
    }
    fv_wgmma_commit();
    fv_wgmma_wait<0>();
#pragma unroll
    for (int token = 0; token < TOKENS; token++) fv_wgmma_pin(s.products[token]);
    return s;
}

/* A thread's share of a record's addend: two chunks of its row of sums. Neighbouring quads take theirs in
 * opposite orders, and so never meet in a bank. */
struct addend {
    float values[8], factor;
    uint32_t bytes[2];
};

/* `count` of the tile's records are live. */
template <int TOKENS>
FV_DEVICE void make_addends(addend *out, const adder_thread &t, const tile_share<TOKENS> &s, uint32_t count) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const key_record &r = s.records[i];
        float values[8];
#pragma unroll
        for (int v = 0; v < 8; v++) {
            int e = v / 2 * 4 + 2 * i + v % 2;
            values[v] = s.products[0][e];
            if constexpr (TOKENS == 2)
                values[v] = fmaf(values[v], record_gradient(r, 0), s.products[1][e] * record_gradient(r, 1));
        }
#pragma unroll
        for (int v = 0; v < 8; v++) out[i].values[v] = t.chunk & 64 ? values[v ^ 4] : values[v];
        out[i].factor = TOKENS == 2 ? 1.0f : record_gradient(r, 0);
        uint32_t row = t.record + 8 * i < count ? record_place(r) : RANGE_KEYS + t.quad + 8 * i;
        out[i].bytes[0] = row * sizeof(float[SLICE_COLUMNS]) + t.chunk;
        out[i].bytes[1] = out[i].bytes[0] ^ 64;
    }
}

template <int COUNT>
FV_DEVICE void add_in_turn(key_shared *sh, addend *own, int adder) {
    float4 sums[2 * COUNT + 1];
    /* No arithmetic that can be done before the turn may be put off into it. */
#pragma unroll 1
    for (uint32_t never = COUNT ? fv_never() : 0; __builtin_expect(never, 0); never /= 2) {
#pragma unroll
        for (int e = 0; e < 8 * COUNT; e++) own[e / 8].values[e % 8] *= 2, own[e / 8].bytes[e % 2] += never;
    }
    fv_barrier_sync(SUMS_BARRIERS + adder, 2 * FV_WARPGROUP);
#pragma unroll
    for (int e = 0; e < 2 * COUNT; e++)
        sums[e] = *(const float4 *)((char *)sh->sums + own[e / 2].bytes[e % 2]);
#pragma unroll
    for (int e = 0; e < 2 * COUNT; e++) {
        const float *v = &own[e / 2].values[e % 2 * 4], factor = own[e / 2].factor;
        *(float4 *)((char *)sh->sums + own[e / 2].bytes[e % 2]) =
            make_float4(fmaf(v[0], factor, sums[e].x), fmaf(v[1], factor, sums[e].y),
                        fmaf(v[2], factor, sums[e].z), fmaf(v[3], factor, sums[e].w));
    }
    fv_barrier_arrive(SUMS_BARRIERS + (adder + 1) % ADDERS, 2 * FV_WARPGROUP);
}

FV_DEVICE void free_stage(key_shared *sh, const adder_thread &t, uint32_t stage) {
    __syncwarp();
    if (t.quad + t.chunk == 0) fv_pipe_release(&sh->pipes[stage]);
}

/* A step of FULL whole tiles, and one of `count` records. A warp that has none of those skips them. */
template <int TYPE, int TOKENS, int FULL>
FV_DEVICE void take_step(key_shared *sh, const adder_thread &t, const key_record (&first)[2], uint32_t stage,
                         uint32_t count, int adder) {
    uint32_t weighted_q = fv_shared_address(sh->weighted_q[stage]);
    addend own[2 * FULL + 2];
    const key_record *more = &sh->records[stage][FV_TILE_ROWS + t.record];
    const key_record records[2] = {FULL ? more[0] : first[0], FULL ? more[8] : first[1]};
    if constexpr (FULL) make_addends(own, t, multiply<TYPE, TOKENS>(t, first, weighted_q), UINT32_MAX);
    tile_share<TOKENS> last = multiply<TYPE, TOKENS>(t, records, weighted_q);
    free_stage(sh, t, stage);
    if (__any_sync(~0u, t.record < count)) {
        make_addends(&own[2 * FULL], t, last, count);
        add_in_turn<2 * FULL + 2>(sh, own, adder);
    } else {
        add_in_turn<2 * FULL>(sh, own, adder);
    }
}

/* Adds the sums to those in global memory, and leaves zeros. The item that it may wait for has an earlier
 * ticket, and so is under way. */
FV_DEVICE void end_item(const key_params *p, key_shared *sh, step_note note) {
    int thread = (int)threadIdx.x - FV_WARPGROUP, place = note.target / SLICES;
    int64_t first_key =
        (int64_t)(place / p->batch.ranges) * p->sums.keys + place % p->batch.ranges * RANGE_KEYS;
    float *to = p->sums.rows + (first_key + thread / ROW_CHUNKS) * FV_INDEX_DIM +
                note.target % SLICES * SLICE_COLUMNS + thread % ROW_CHUNKS * 4;
    if (p->sums.turns && __any_sync(~0u, thread == 0)) {
        while (__any_sync(~0u, *(volatile int32_t *)&p->sums.turns[note.target] != note.turn))
            __nanosleep(100);
        __threadfence();
    }
    fv_barrier_sync(ITEM_BARRIER, ADDER_THREADS);
#pragma unroll 2
    for (int at = thread; at < RANGE_KEYS * ROW_CHUNKS; at += ADDER_THREADS) {
        float4 sum = sh->sums[at];
        sh->sums[at] = make_float4(0, 0, 0, 0);
        fv_add4(to, sum.x, sum.y, sum.z, sum.w, sum.x != 0 || sum.y != 0 || sum.z != 0 || sum.w != 0);
        to += ADDER_THREADS / ROW_CHUNKS * FV_INDEX_DIM;
    }
    fv_barrier_sync(ITEM_BARRIER, ADDER_THREADS);
    if (p->sums.turns && thread == 0) __threadfence(), atomicAdd(&p->sums.turns[note.target], 1);
}

template <int TYPE, int TOKENS>
FV_DEVICE void run_adds(const key_params *p, key_shared *sh, int adder) {
    uint32_t lane = fv_lane();
    const adder_thread t = {fv_kept((fv_warp_in_group() + adder) % 4 * WARP_RECORDS + lane / 4),
                            {fv_kept(13 - lane % 4 * 2), fv_kept(5 - lane % 4 * 2)},
                            fv_kept(lane % 8 * sizeof(float4)),
                            fv_kept(lane / 4)};
    if (adder == ADDERS - 1) fv_barrier_arrive(SUMS_BARRIERS, 2 * FV_WARPGROUP);
#pragma unroll 1
    for (uint32_t step = adder;; step += ADDERS) {
        uint32_t stage = step % STAGES;
        fv_pipe_await(&sh->pipes[stage], step / STAGES);
        int count = sh->notes[stage].count;
        const key_record first[2] = {sh->records[stage][t.record], sh->records[stage][t.record + 8]};
        if (__any_sync(~0u, count > FV_TILE_ROWS)) {
            take_step<TYPE, TOKENS, 1>(sh, t, first, stage, count - FV_TILE_ROWS, adder);
        } else if (__any_sync(~0u, count > 0)) {
            take_step<TYPE, TOKENS, 0>(sh, t, first, stage, count, adder);
        } else if (__any_sync(~0u, count == ITEM_ENDS)) {
            step_note note = sh->notes[stage];
            free_stage(sh, t, stage);
            end_item(p, sh, note);
        } else {
            if (__any_sync(~0u, count == LAST_TURN)) fv_barrier_sync(SUMS_BARRIERS + adder, 2 * FV_WARPGROUP);
            return;
        }
    }
}

template <int TYPE, int TOKENS>
FV_KERNEL(THREADS, 1)
add_records(FV_PARAMS(key_params) p) {
    auto *sh = (key_shared *)fv_fixed_shared_memory();
    if (threadIdx.x < STAGES) fv_pipe_init_threads(&sh->pipes[threadIdx.x], 1, 4);
    for (int at = (int)threadIdx.x; at < (RANGE_KEYS + WARP_RECORDS) * ROW_CHUNKS; at += THREADS)
        sh->sums[at] = make_float4(0, 0, 0, 0);
    fv_fence_async_shared();
    __syncthreads();
    int group = fv_uniform((int)(threadIdx.x / FV_WARPGROUP));
    if (group == 0) {
        fv_registers_release<32>();
        run_loads(&p, sh);
    } else {
        fv_registers_acquire<112>();
        run_adds<TYPE, TOKENS>(&p, sh, group - 1);
    }
}

fv_status fv_add_records(const row_groups *g, const record_batch *batch, const slice_sums *sums,
                         const fv_call *call) {
    static void (*const kernels[2][2])(key_params) = {
        {add_records<FV_BFLOAT16, 1>, add_records<FV_BFLOAT16, 2>},
        {add_records<FV_FLOAT16, 1>, add_records<FV_FLOAT16, 2>}};
    return fv_launch(kernels[g->a.in.q.dtype == FV_FLOAT16][g->two_tokens], call->device.processors, THREADS,
                     sizeof(key_shared), call, key_params{*batch, *sums});
}

struct finish_params {
    slice_sums sums;
    fv_tensor dk;
};

enum { FINISH_THREADS = 256 };

/* A thread takes four columns. Of every 16, lane c of a quad has left pairs c and 4 + c together. */
FV_KERNEL(FINISH_THREADS, 1) finish_slices(FV_PARAMS(finish_params) p) {
    int64_t elements = (int64_t)p.sums.keys * FV_INDEX_DIM;
    int64_t first = ((int64_t)blockIdx.x * FINISH_THREADS + threadIdx.x) * 4;
    if (first >= elements) return;
    const float *from = p.sums.rows + first / 16 * 16 + first % 8 * 2 + first % 16 / 8 * 2;
    float4 sum = make_float4(0, 0, 0, 0);
#pragma unroll 4
    for (int copy = 0; copy < p.sums.copies; copy++, from += elements) {
        float2 low = *(const float2 *)from, high = *(const float2 *)(from + 4);
        sum = make_float4(sum.x + low.x, sum.y + low.y, sum.z + high.x, sum.w + high.y);
    }
    if (p.dk.dtype == FV_FLOAT32)
        ((float4 *)p.dk.data)[first / 4] = sum;
    else if (p.dk.dtype == FV_FLOAT16)
        ((uint2 *)p.dk.data)[first / 4] =
            make_uint2(fv_pack<FV_FLOAT16>(sum.x, sum.y), fv_pack<FV_FLOAT16>(sum.z, sum.w));
    else
        ((uint2 *)p.dk.data)[first / 4] =
            make_uint2(fv_pack<FV_BFLOAT16>(sum.x, sum.y), fv_pack<FV_BFLOAT16>(sum.z, sum.w));
}

fv_status fv_finish_slices(const slice_sums *sums, const fv_tensor *dk, const fv_call *call) {
    return fv_launch(finish_slices, fv_ceil_div((int64_t)sums->keys * FV_INDEX_DIM / 4, FINISH_THREADS),
                     FINISH_THREADS, 0, call, finish_params{*sums, *dk});
}
