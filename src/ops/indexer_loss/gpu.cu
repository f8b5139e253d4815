/* The loss of each row on any GPU. A block takes a row, and each thread writes the slots that it read. The
 * block's size depends on K alone, and with it the order of every sum. */
#include "gpu/tile/reduce.cuh"
#include "gpu/tile/slot_reads.cuh"
#include "ops/indexer_loss/row.h"

enum { MOST_THREADS = 1024, BATCH = 8 };

/* What a thread has seen of its row. The sum is of exp(score - top). */
struct row_sums {
    float top, sum, mass;
};

FV_DEVICE void read_batch(fv_loss_slot (&batch)[BATCH], const fv_indexer_loss_args *a, int first,
                          int length) {
    float scores[BATCH], mass[BATCH];
    int32_t keys[BATCH];
    bool listed = fv_present(&a->indices);
    fv_read_slot_floats(scores, &a->scores, blockIdx.x, first, (int)blockDim.x, length, -INFINITY);
    fv_read_slot_floats(mass, &a->mass, blockIdx.x, first, (int)blockDim.x, length, 0.0f);
    fv_read_slot_keys(keys, &a->indices, blockIdx.x, first, (int)blockDim.x, listed ? length : 0, a->keys);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
        batch[i] = fv_loss_slot_of(scores[i], mass[i], !listed || keys[i] != FV_DEAD);
}

FV_DEVICE void add_batch(row_sums *s, const fv_loss_slot (&batch)[BATCH]) {
    float top = s->top;
#pragma unroll
    for (int i = 0; i < BATCH; i++) top = fmaxf(top, batch[i].score);
    s->sum *= expf(s->top - top), s->top = top;
#pragma unroll
    for (int i = 0; i < BATCH; i++) s->sum += expf(batch[i].score - top), s->mass += batch[i].mass;
}

FV_DEVICE row_sums merge_lanes(row_sums s) {
    float top = fv_lane_max<32>(s.top);
    return {top, fv_lane_sum<32>(s.sum * expf(s.top - top)), fv_lane_sum<32>(s.mass)};
}

FV_DEVICE fv_divergence merge_lanes(fv_divergence d) {
    return {fv_lane_sum<32>(d.loss), fv_lane_sum<32>(d.gradient)};
}

/* Gives lane w of every warp what warp w brought. Lanes beyond the warps get `none`. */
template <typename Value>
FV_DEVICE Value share_among_warps(Value *places, Value own, Value none) {
    if (threadIdx.x % 32 == 0) places[threadIdx.x / 32] = own;
    __syncthreads();
    return threadIdx.x % 32 < blockDim.x / 32 ? places[threadIdx.x % 32] : none;
}

struct loss_shared {
    row_sums sums[32];
    fv_divergence totals[32];
};

FV_KERNEL(MOST_THREADS, 1) compare_rows(FV_PARAMS(fv_indexer_loss_args) a) {
    auto *shared = (loss_shared *)fv_shared_memory();
    int length = fv_row_length(&a.lengths, blockIdx.x, a.scores.shape[1]),
        written = fv_gradient_width(&a, length);
    int step = BATCH * (int)blockDim.x;
    const row_sums none = {-FLT_MAX, 0.0f, 0.0f};
    row_sums sums = none;
    fv_loss_slot batch[BATCH];
    /* Backwards, so that the batch left in registers is the one that is wanted first. */
    for (int first = max(length - 1, 0) / step * step; first >= 0; first -= step) {
        read_batch(batch, &a, first + (int)threadIdx.x, length);
        add_batch(&sums, batch);
    }
    sums = merge_lanes(share_among_warps(shared->sums, merge_lanes(sums), none));
    fv_row_norms norms = {fv_per_mass(sums.mass), sums.top, logf(sums.sum)};

    fv_divergence total = {0.0f, 0.0f};
    for (int first = (int)threadIdx.x; first < length; first += step) {
        if (first >= step) read_batch(batch, &a, first, length);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            fv_divergence d = fv_key_divergence(batch[i].score, batch[i].mass, norms);
            total.loss += d.loss, total.gradient += d.gradient;
        }
    }
    total = merge_lanes(share_among_warps(shared->totals, merge_lanes(total), {0.0f, 0.0f}));
    if (threadIdx.x == 0) ((float *)a.loss.data)[blockIdx.x] = total.loss;

    for (int first = (int)threadIdx.x; first < written; first += step) {
        if (first >= step || length > step) read_batch(batch, &a, first, length);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int slot = first + i * (int)blockDim.x;
            float gradient = fv_key_divergence(batch[i].score, batch[i].mass, norms).gradient;
            if (slot < written)
                ((float *)a.d_scores.data)[blockIdx.x * a.scores.shape[1] + slot] =
                    fv_balanced_gradient(gradient, batch[i].mass, norms, total.gradient);
        }
    }
}

FV_KERNEL(MOST_THREADS, 1) add_rows(FV_PARAMS(fv_indexer_loss_args) a) {
    double sum = 0;
#pragma unroll 8
    for (int64_t row = threadIdx.x; row < a.loss.shape[0]; row += MOST_THREADS)
        sum += ((const float *)a.loss.data)[row];
    float total =
        fv_lane_sum<32>(share_among_warps((float *)fv_shared_memory(), fv_lane_sum<32>((float)sum), 0.0f));
    if (threadIdx.x == 0) *(float *)a.total.data = total;
}

static fv_status run(const void *args, const fv_call *call) {
    const auto *a = (const fv_indexer_loss_args *)args;
    int64_t warps = fv_clamp(fv_ceil_div(a->scores.shape[1], 32 * (int64_t)BATCH), 1, MOST_THREADS / 32);
    FV_TRY(fv_launch(compare_rows, a->loss.shape[0], 32 * (int)warps, sizeof(loss_shared), call, *a));
    return fv_launch(add_rows, fv_present(&a->total), MOST_THREADS, sizeof(loss_shared), call, *a);
}

FV_IMPL fv_indexer_loss_gpu = {FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, NULL, run};
