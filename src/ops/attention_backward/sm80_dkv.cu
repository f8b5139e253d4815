/* The second pass of the mma.sync backward:
 *
 *     dkv[id_n] += sum_h ds[h,n] * q[h] + p[h,n] * (dout[h] - residual[h] * q[h])
 *
 * A warp owns one token and 32 columns, whose q and dout it keeps in registers for all heads. The adds bound
 * this pass, and they are fastest when one instruction covers a whole cache line. So each result passes
 * through shared memory, which gives a lane one column. The warps of a block share only the records.
 *
 * Where dkv is larger than L2, rows are cut into segments, and all tokens do one segment before the next.
 * With ascending ids, the rows being added to then stay in L2. */
#include "gpu/ptx/matrix.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/tile/key_window.cuh"
#include "gpu/tile/padded.cuh"
#include "ops/attention_backward/sm80.cuh"

enum {
    WARPS = 4,
    THREADS = 32 * WARPS,
    COLUMNS = 32,
    SLOTS = FV_RECORD_SLOTS,
    WINDOW_SLOTS = FV_WINDOW_BATCH * THREADS
};

/* Each segment loads q and dout again, so it should have this many tiles. */
enum { LEAST_SEGMENT_TILES = 4 };

struct dkv_params {
    fv_sm80_chunk chunk;
    uint32_t parts, segments; /* a token's columns and slots are cut into these */
};

template <int HEAD_BLOCKS>
struct dkv_shared {
    alignas(16) fv_record records[2][HEAD_BLOCKS];
    alignas(16) int32_t keys[WINDOW_SLOTS];
    alignas(16) float rows[WARPS][16][COLUMNS + 4]; /* padded against bank conflicts */
};

/* The b operands for 16 heads and the 32 columns from `first_column`. Column n of product j stands for column
 * 4 * n + j, so that a lane loads four neighbours and ends up with the sums of eight. */
FV_DEVICE void load_operands(uint32_t (&b)[4][2], const fv_tensor *t, int64_t token, int first_head,
                             int first_column) {
    int lane = fv_lane(), column = first_column + lane / 4 * 4;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint2 rows[2] = {};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int head = first_head + 8 * i + lane % 4 * 2 + r;
            if (head < t->shape[1] && column < t->shape[2])
                rows[r] = *(const uint2 *)(fv_head_row(t, token, head) + column);
        }
        b[0][i] = __byte_perm(rows[0].x, rows[1].x, 0x5410),
        b[1][i] = __byte_perm(rows[0].x, rows[1].x, 0x7632);
        b[2][i] = __byte_perm(rows[0].y, rows[1].y, 0x5410),
        b[3][i] = __byte_perm(rows[0].y, rows[1].y, 0x7632);
    }
}

/* dout -= residual * q, for operands of the 16 heads from `first_head`. */
template <int TYPE>
FV_DEVICE void correct(uint32_t (&dout)[4][2], const uint32_t (&q)[4][2], const float *residuals,
                       int first_head, int heads) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int head = first_head + 8 * i + fv_lane() % 4 * 2;
        float2 residual = {head < heads ? residuals[head] : 0.0f,
                           head + 1 < heads ? residuals[head + 1] : 0.0f};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            float2 x = fv_unpack<TYPE>(dout[j][i]), y = fv_unpack<TYPE>(q[j][i]);
            dout[j][i] = fv_pack<TYPE>(x.x - residual.x * y.x, x.y - residual.y * y.y);
        }
    }
}

/* `matrices` is this lane's address in the first record, for the first 16 heads. */
template <int TYPE, int STEPS>
FV_DEVICE void multiply(float (&sums)[4][4], uint32_t matrices, const uint32_t (&b)[STEPS][4][2], int heads) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        if (step > STEPS / 2 && 16 * step >= heads) break;
        uint32_t a[4];
        fv_load_matrices<true>(a,
                               matrices + step / 2 * sizeof(fv_record) + step % 2 * sizeof fv_record::ds[0]);
#pragma unroll
        for (int j = 0; j < 4; j++) fv_mma<TYPE>(sums[j], a, b[step][j][0], b[step][j][1]);
    }
}

/* Adds a warp's sums for 16 slots to their keys' rows. `column` is this lane's place in row 0 of dkv, or
 * null. */
FV_DEVICE void scatter(const float (&sums)[4][4], float (*rows)[COLUMNS + 4], const int32_t *keys,
                       uint32_t live, float *column, uint32_t row_bytes) {
    uint32_t lane = threadIdx.x % 32;
    auto add = [=](uint32_t key, float value) {
        atomicAdd((float *)((char *)column + (uint64_t)key * row_bytes), value);
    };
    __syncwarp();
#pragma unroll
    for (int e = 0; e < 4; e++)
        *(float4 *)&rows[lane / 4 + e / 2 * 8][lane % 4 * 8 + e % 2 * 4] =
            make_float4(sums[0][e], sums[1][e], sums[2][e], sums[3][e]);
    __syncwarp();
    if (!column) return;
    if (live != 0xffff) {
#pragma unroll 1
        for (; live; live &= live - 1) add(keys[__ffs(live) - 1], rows[__ffs(live) - 1][lane]);
        return;
    }
    /* With no test between the adds, none waits for a load. */
    float values[16];
    int4 fours[4];
#pragma unroll
    for (int row = 0; row < 16; row++) values[row] = rows[row][lane];
#pragma unroll
    for (int i = 0; i < 4; i++) fours[i] = ((const int4 *)keys)[i];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        add(fours[i].x, values[4 * i]), add(fours[i].y, values[4 * i + 1]);
        add(fours[i].z, values[4 * i + 2]), add(fours[i].w, values[4 * i + 3]);
    }
}

/* Starts to load a tile's records, if it has any. */
template <int HEAD_BLOCKS>
FV_DEVICE void fetch(fv_record (&to)[HEAD_BLOCKS], const fv_record *from, uint32_t head_blocks,
                     uint32_t live) {
    if (!live) return;
#pragma unroll
    for (uint32_t step = 0; step < sizeof to; step += 16 * THREADS) {
        uint32_t byte = step + 16 * threadIdx.x;
        if (byte < sizeof to)
            fv_copy_async(fv_shared_address(to) + byte, (const char *)from + byte,
                          byte < head_blocks * sizeof *to);
    }
    fv_copy_commit();
}

template <int TYPE, int HEAD_BLOCKS>
FV_KERNEL(THREADS, (HEAD_BLOCKS > 2 ? 8 : 16) / WARPS)
attention_dkv_sm80(FV_PARAMS(dkv_params) p) {
    const fv_sm80_chunk *chunk = &p.chunk;
    auto *shared = (dkv_shared<HEAD_BLOCKS> *)fv_shared_memory();
    const fv_attention_inputs *in = &chunk->args.in;
    int warp = fv_uniform((int)(threadIdx.x / 32)), lane = fv_lane(), heads = (int)in->q.shape[1],
        dim = (int)in->q.shape[2];
    uint32_t row = blockIdx.x / p.parts, segment = row / chunk->tokens;
    int token = chunk->first_token + (int)(row % chunk->tokens),
        first_column = ((int)(blockIdx.x % p.parts) * WARPS + warp) * COLUMNS;
    int length = fv_uniform(fv_row_length(&in->lengths, token, in->indices.shape[1]));
    int segment_tiles = max((int)fv_ceil_div(length, (int64_t)SLOTS * p.segments), (int)LEAST_SEGMENT_TILES);
    int begin = (int)fv_min(length, (int64_t)segment * segment_tiles * SLOTS),
        end = (int)fv_min(length, begin + (int64_t)segment_tiles * SLOTS);
    if (begin == end) return;

    uint32_t q[2 * HEAD_BLOCKS][4][2], dout[2 * HEAD_BLOCKS][4][2];
#pragma unroll
    for (int step = 0; step < 2 * HEAD_BLOCKS; step++) {
        load_operands(q[step], &in->q, token, 16 * step, first_column);
        load_operands(dout[step], &chunk->args.dout, token, 16 * step, first_column);
    }

    fv_read_keys<THREADS>(shared->keys, WINDOW_SLOTS, in, token, begin, end);
#pragma unroll
    for (int step = 0; step < 2 * HEAD_BLOCKS; step++)
        correct<TYPE>(dout[step], q[step], fv_residuals_of(chunk, token), 16 * step, heads);

    float *column = first_column + lane < dim ? chunk->sums.dkv + first_column + lane : NULL;
    for (;;) {
        const fv_record *stored = fv_records_of(chunk, token, begin / SLOTS);
        uint32_t tiles = (min(end - begin, (int)WINDOW_SLOTS) + SLOTS - 1) / SLOTS;
        __syncthreads();
        uint32_t next_live = fv_live_slots(shared->keys);
        fetch(shared->records[0], stored, chunk->head_blocks, next_live);
        for (uint32_t tile = 0; tile < tiles; tile++) {
            uint32_t live = next_live;
            next_live = tile + 1 < tiles ? fv_live_slots(&shared->keys[(tile + 1) * SLOTS]) : 0;
            fv_copy_wait<0>();
            __syncthreads();
            fetch(shared->records[~tile % 2], stored += chunk->head_blocks, chunk->head_blocks, next_live);
            if (!live || first_column >= dim) continue;

            const fv_record *records = shared->records[tile % 2];
#pragma unroll 1
            for (int half = 0; half < 2; half++) {
                float sums[4][4] = {};
                multiply<TYPE>(sums, fv_shared_address(&records->ds[0][half]) + 16 * lane, q, heads);
                multiply<TYPE>(sums, fv_shared_address(&records->p[0][half]) + 16 * lane, dout, heads);
                scatter(sums, shared->rows[warp], &shared->keys[tile * SLOTS + 16 * half],
                        live >> 16 * half & 0xffff, column, dim * sizeof(float));
            }
        }
        if ((begin += WINDOW_SLOTS) >= end) return;
        __syncthreads();
        fv_read_keys<THREADS>(shared->keys, WINDOW_SLOTS, in, token, begin, end);
    }
}

template <int HEAD_BLOCKS>
static fv_status launch(const fv_sm80_chunk *chunk, const fv_call *call) {
    const fv_tensor *q = &chunk->args.in.q;
    int64_t sum_bytes = fv_element_count(&chunk->args.dkv) * (int64_t)sizeof(float);
    int64_t segments =
        fv_min(fv_ceil_div(sum_bytes, call->device.cache_bytes / 2), chunk->tiles / LEAST_SEGMENT_TILES);
    dkv_params p = {*chunk, (uint32_t)fv_ceil_div(q->shape[2], (int64_t)WARPS * COLUMNS),
                    (uint32_t)fv_max(segments, 1)};
    return fv_launch(q->dtype == FV_BFLOAT16 ? attention_dkv_sm80<FV_BFLOAT16, HEAD_BLOCKS>
                                             : attention_dkv_sm80<FV_FLOAT16, HEAD_BLOCKS>,
                     (int64_t)p.segments * chunk->tokens * p.parts, THREADS, sizeof(dkv_shared<HEAD_BLOCKS>),
                     call, p);
}

fv_status fv_sm80_add_dkv(const fv_sm80_chunk *chunk, const fv_call *call) {
    if (chunk->head_blocks == 1) return launch<1>(chunk, call);
    return chunk->head_blocks == 2 ? launch<2>(chunk, call) : launch<4>(chunk, call);
}
