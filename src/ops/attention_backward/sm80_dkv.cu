/* The second pass of the mma.sync backward:  dkv[id_n] += sum_h scale * ds[h,n] * q[h] + p[h,n] * dout[h].
 *
 * A warp owns one token and 32 columns, whose q and dout it keeps in registers for all heads. The adds bound
 * this pass, and they are fastest when one instruction covers a whole cache line. So each result passes
 * through shared memory, which gives a lane one column. The warps of a block share only the records. */
#include "gpu/ptx/matrix.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/tile/padded.cuh"
#include "ops/attention_backward/sm80.cuh"

enum { WARPS = 4, THREADS = 32 * WARPS, COLUMNS = 32, SLOTS = FV_RECORD_SLOTS };

template <int HEAD_BLOCKS>
struct dkv_shared {
    alignas(16) fv_record records[2][HEAD_BLOCKS];
    alignas(16) int32_t keys[2][SLOTS];
    alignas(16) float rows[WARPS][16][COLUMNS + 4]; /* padded against bank conflicts */
};

/* The b operands for 16 heads and the 32 columns from `first_column`. Column n of product j stands for column
 * 4 * n + j, so that a lane loads four neighbours and ends up with the sums of eight. */
FV_DEVICE void load_operands(uint32_t (&b)[4][2], const fv_tensor *t, int64_t token, int first_head,
                             int first_column) {
    int lane = (int)threadIdx.x % 32, column = first_column + lane / 4 * 4;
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

/* Adds a warp's sums for 16 slots to their keys' rows. `column` is this lane's place in row 0 of dkv. */
FV_DEVICE void scatter(const float (&sums)[4][4], float (*rows)[COLUMNS + 4], const int32_t *keys,
                       float *column, uint32_t dim, bool present) {
    int lane = (int)threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int e = 0; e < 4; e++)
        *(float4 *)&rows[lane / 4 + e / 2 * 8][lane % 4 * 8 + e % 2 * 4] =
            make_float4(sums[0][e], sums[1][e], sums[2][e], sums[3][e]);
    __syncwarp();
    if (!present) return;
#pragma unroll
    for (int row = 0; row < 16; row += 4) {
        int4 four = *(const int4 *)&keys[row];
        const int32_t key[4] = {four.x, four.y, four.z, four.w};
        const float value[4] = {rows[row][lane], rows[row + 1][lane], rows[row + 2][lane],
                                rows[row + 3][lane]};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (key[i] >= 0) atomicAdd(column + (uint64_t)(uint32_t)key[i] * dim, value[i]);
    }
}

/* Starts to load a tile's records, and says whether it has a live slot. */
template <int HEAD_BLOCKS>
FV_DEVICE bool fetch(dkv_shared<HEAD_BLOCKS> *shared, const fv_sm80_chunk *chunk, int token, int tile,
                     int32_t key) {
    if (!__any_sync(0xffffffff, key != FV_DEAD)) return false;
    if (threadIdx.x < SLOTS) shared->keys[tile % 2][threadIdx.x] = key;
    const char *from = (const char *)(fv_records_of(chunk, token) + (int64_t)tile * chunk->head_blocks);
    uint32_t to = fv_shared_address(shared->records[tile % 2]);
    for (uint32_t byte = 16 * threadIdx.x; byte < chunk->head_blocks * sizeof(fv_record);
         byte += 16 * THREADS)
        fv_copy_async(to + byte, from + byte, true);
    fv_copy_commit();
    return true;
}

template <int TYPE, int HEAD_BLOCKS>
FV_KERNEL(THREADS, HEAD_BLOCKS > 2 ? 2 : 4)
attention_dkv_sm80(FV_PARAMS(fv_sm80_chunk) chunk) {
    auto *shared = (dkv_shared<HEAD_BLOCKS> *)fv_shared_memory();
    const fv_attention_inputs *in = &chunk.args.in;
    int warp = (int)threadIdx.x / 32, lane = (int)threadIdx.x % 32, heads = (int)in->q.shape[1],
        dim = (int)in->q.shape[2];
    uint32_t parts = (dim + WARPS * COLUMNS - 1) / (WARPS * COLUMNS);
    int token = chunk.first_token + (int)(blockIdx.x / parts),
        first_column = ((int)(blockIdx.x % parts) * WARPS + warp) * COLUMNS;
    int length = fv_row_length(&in->lengths, token, in->indices.shape[1]);

    uint32_t q[2 * HEAD_BLOCKS][4][2], dout[2 * HEAD_BLOCKS][4][2];
#pragma unroll
    for (int step = 0; step < 2 * HEAD_BLOCKS; step++) {
        load_operands(q[step], &in->q, token, 16 * step, first_column);
        load_operands(dout[step], &chunk.args.dout, token, 16 * step, first_column);
    }

    bool next_live = fetch(shared, &chunk, token, 0, fv_slot_key(in, token, lane, length));
    for (int tile = 0; tile * SLOTS < length; tile++) {
        int32_t next_key = fv_slot_key(in, token, (tile + 1) * SLOTS + lane, length);
        bool live = next_live;
        fv_copy_wait<0>();
        __syncthreads();
        next_live = fetch(shared, &chunk, token, tile + 1, next_key);
        if (!live || first_column >= dim) continue;

        const fv_record *records = shared->records[tile % 2];
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            float sums[4][4] = {};
            multiply<TYPE>(sums, fv_shared_address(&records->ds[0][half]) + 16 * lane, q, heads);
#pragma unroll
            for (int e = 0; e < 16; e++) sums[e / 4][e % 4] *= in->scale;
            if (first_column < chunk.args.dout.shape[2])
                multiply<TYPE>(sums, fv_shared_address(&records->p[0][half]) + 16 * lane, dout, heads);
            scatter(sums, shared->rows[warp], &shared->keys[tile % 2][16 * half],
                    chunk.dkv + first_column + lane, dim, first_column + lane < dim);
        }
    }
}

template <int HEAD_BLOCKS>
static fv_status launch(const fv_sm80_chunk *chunk, const fv_call *call) {
    const fv_tensor *q = &chunk->args.in.q;
    return fv_launch(q->dtype == FV_BFLOAT16 ? attention_dkv_sm80<FV_BFLOAT16, HEAD_BLOCKS>
                                             : attention_dkv_sm80<FV_FLOAT16, HEAD_BLOCKS>,
                     chunk->tokens * fv_ceil_div(q->shape[2], WARPS * COLUMNS), THREADS,
                     sizeof(dkv_shared<HEAD_BLOCKS>), call, *chunk);
}

fv_status fv_sm80_add_dkv(const fv_sm80_chunk *chunk, const fv_call *call) {
    if (chunk->head_blocks == 1) return launch<1>(chunk, call);
    return chunk->head_blocks == 2 ? launch<2>(chunk, call) : launch<4>(chunk, call);
}
