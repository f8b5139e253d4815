#include "cpu/parallel.h"
#include "ops/indexer_loss/row.h"

static fv_loss_slot read_slot(const fv_indexer_loss_args *a, int64_t row, int32_t slot, int32_t length) {
    bool live = fv_present(&a->indices) ? fv_listed_key(&a->indices, row, slot, length, a->keys) != FV_DEAD
                                        : slot < length;
    return fv_loss_slot_of(fv_load_float32(&a->scores, row, slot), fv_load_float32(&a->mass, row, slot),
                           live);
}

static fv_row_norms measure_row(const fv_indexer_loss_args *a, int64_t row, int32_t length) {
    float top = -FLT_MAX;
    double mass = 0, sum = 0;
    for (int32_t slot = 0; slot < length; slot++) {
        fv_loss_slot read = read_slot(a, row, slot, length);
        top = read.score > top ? read.score : top;
        mass += read.mass;
    }
    for (int32_t slot = 0; slot < length; slot++) sum += expf(read_slot(a, row, slot, length).score - top);
    return (fv_row_norms){fv_per_mass((float)mass), top, (float)log(sum)};
}

static void compare_row(const void *args, int worker, int64_t row) {
    (void)worker;
    const fv_indexer_loss_args *a = args;
    int64_t width = a->scores.shape[1];
    int32_t length = fv_row_length(&a->lengths, row, width), written = fv_gradient_width(a, length);
    fv_row_norms norms = measure_row(a, row, length);
    double loss = 0, excess = 0;
    float *d_scores = written ? (float *)a->d_scores.data + row * width : NULL;
    for (int32_t slot = 0; slot < fv_max(length, written); slot++) {
        fv_loss_slot read = read_slot(a, row, slot, length);
        fv_divergence d = fv_key_divergence(read.score, read.mass, norms);
        loss += d.loss, excess += d.gradient;
        if (slot < written) d_scores[slot] = d.gradient;
    }
    for (int32_t slot = 0; slot < written; slot++)
        d_scores[slot] =
            fv_balanced_gradient(d_scores[slot], read_slot(a, row, slot, length).mass, norms, (float)excess);
    ((float *)a->loss.data)[row] = (float)loss;
}

static fv_status run(const void *args, const fv_call *call) {
    const fv_indexer_loss_args *a = args;
    int64_t rows = a->loss.shape[0];
    fv_run_tasks(compare_row, a, rows,
                 fv_worker_count(&call->device, 60.0 * (double)fv_element_count(&a->scores)));
    if (!fv_present(&a->total)) return FV_OK;
    double total = 0;
    for (int64_t row = 0; row < rows; row++) total += ((const float *)a->loss.data)[row];
    *(float *)a->total.data = (float)total;
    return FV_OK;
}

FV_IMPL fv_indexer_loss_cpu = {FV_BACKEND_CPU, NULL, NULL, run};
