#include "core/inputs.h"

#include <inttypes.h>

#include "rules/slots.h"

static void check_scale(fv_check *check, float scale) {
    fv_check_that(check, isfinite(scale), "scale must be finite, got %g", (double)scale);
}

void fv_default_to_no_rows(fv_tensor *pool, const fv_tensor *q) {
    if (!fv_present(pool))
        *pool = fv_contiguous(NULL, (fv_dtype)q->dtype, q->device, 2, (const int64_t[]){0, q->shape[2]});
}

/* Which of the optional inputs go together. */
static void check_pool_options(fv_check *check, const fv_attention_inputs *in) {
    bool listed = fv_present(&in->indices), ranged = fv_present(&in->starts) || fv_present(&in->ends);
    bool window = fv_present(&in->window_kv);
    fv_check_that(check, window || fv_present(&in->kv), "give kv, window_kv or both, got neither");
    fv_check_that(check, fv_present(&in->kv) || !(listed || ranged),
                  "indices, starts and ends need kv, got none");
    fv_check_that(check, !(listed && ranged), "give either indices, or starts and ends, got some of each");
    fv_check_that(check, listed || !fv_present(&in->lengths), "lengths needs indices, got none");
    if (window) {
        fv_check_that(check, in->window > 0, "window must be 1 or more with window_kv, got %" PRId64,
                      in->window);
        fv_check_that(check, fv_present(&in->window_ends), "window_kv needs window_ends, got none");
    } else {
        fv_check_that(check, !in->window && !fv_present(&in->window_starts) && !fv_present(&in->window_ends),
                      "window, window_starts and window_ends need window_kv, got none");
    }
}

void fv_check_attention_inputs(fv_check *check, fv_attention_inputs *in) {
    fv_check_tensor(check, "q", &in->q, "T, H, D", fv_with_cpu_float32(FV_HALVES, &in->q), FV_ROWS);
    fv_check_axis(check, "H", 1, FV_MAX_HEADS, 1);
    fv_check_axis(check, "D", 16, FV_MAX_DIM, 16);
    check_pool_options(check, in);
    fv_default_to_no_rows(&in->kv, &in->q);
    fv_default_to_no_rows(&in->window_kv, &in->q);
    fv_check_tensor(check, "kv", &in->kv, "N, D", fv_type_of(&in->q), FV_ROWS);
    fv_check_tensor(check, "indices", &in->indices, "T, K", FV_INTEGERS, FV_OPTIONAL);
    fv_check_tensor(check, "lengths", &in->lengths, "T", FV_INTEGERS, FV_OPTIONAL);
    fv_check_tensor(check, "sink", &in->sink, "H", FV_FLOATS, FV_OPTIONAL);
    check_scale(check, in->scale);
    fv_check_tensor(check, "starts", &in->starts, "T", FV_INTEGERS, FV_OPTIONAL);
    fv_check_tensor(check, "ends", &in->ends, "T", FV_INTEGERS, FV_OPTIONAL);
    fv_check_tensor(check, "window_kv", &in->window_kv, "Nw, D", fv_type_of(&in->q), FV_ROWS);
    fv_check_tensor(check, "window_starts", &in->window_starts, "T", FV_INTEGERS, FV_OPTIONAL);
    fv_check_tensor(check, "window_ends", &in->window_ends, "T", FV_INTEGERS, FV_OPTIONAL);
    if (check->status != FV_OK) return;
    int64_t most = fv_max(fv_key_count(in), fv_most_slots(in));
    fv_check_that(check, most <= FV_MAX_EXTENT,
                  "kv and window_kv together must have at most %d keys and slots, got %" PRId64,
                  FV_MAX_EXTENT, most);
}

void fv_check_dense_attention(fv_check *check, fv_attention_inputs *in) {
    fv_check_that(check, !fv_present(&in->indices), "the keys must be given by starts and ends, got indices");
    fv_check_attention_inputs(check, in);
}

void fv_check_attention_results(fv_check *check, const fv_attention_inputs *in, fv_tensor *out,
                                fv_tensor *lse, unsigned flags) {
    fv_check_tensor(check, "out", out, "T, H, d_v", fv_type_of(&in->q), flags | FV_ROWS);
    fv_check_axis(check, "d_v", 16, in->q.shape[2], 16);
    fv_check_tensor(check, "lse", lse, "T, H", FV_TYPE(FV_FLOAT32), flags);
}

void fv_check_mass(fv_check *check, const fv_attention_inputs *in, fv_tensor *mass) {
    fv_check_that(check, fv_present(&in->indices), "mass needs indices, got none");
    fv_check_tensor(check, "mass", mass, "T, K", FV_TYPE(FV_FLOAT32), FV_OUTPUT);
}

static void check_named_factors(fv_check *check, const char *q_name, fv_tensor *q, const char *k_name,
                                fv_tensor *k, fv_tensor *weights, unsigned types) {
    fv_check_tensor(check, q_name, q, "T, Hi, Di", fv_with_cpu_float32(types, q), FV_ROWS);
    fv_check_axis(check, "Hi", 1, FV_MAX_INDEX_HEADS, 1);
    fv_check_axis(check, "Di", FV_INDEX_DIM, FV_INDEX_DIM, 1);
    fv_check_tensor(check, k_name, k, "N, Di", fv_type_of(q), FV_ROWS);
    fv_check_tensor(check, "weights", weights, "T, Hi", FV_FLOATS, FV_INPUT);
}

static void check_indexer_factors(fv_check *check, fv_tensor *q, fv_tensor *k, fv_tensor *weights,
                                  unsigned types) {
    check_named_factors(check, "q", q, "k", k, weights, types);
}

void fv_check_index_tensors(fv_check *check, fv_tensor *q, fv_tensor *k, fv_tensor *weights) {
    check_named_factors(check, "index_q", q, "index_k", k, weights, FV_HALVES);
}

void fv_check_indexer_gradients(fv_check *check, const fv_tensor *q, fv_tensor *dq, fv_tensor *dk,
                                fv_tensor *d_weights) {
    unsigned float32 = FV_TYPE(FV_FLOAT32);
    fv_check_tensor(check, "dq", dq, "T, Hi, Di", fv_type_of(q) | float32, FV_OUTPUT | FV_ROWS);
    fv_check_tensor(check, "dk", dk, "N, Di", float32, FV_OUTPUT | FV_ROWS);
    fv_check_tensor(check, "d_weights", d_weights, "T, Hi", float32, FV_OUTPUT);
}

void fv_check_slot_inputs(fv_check *check, fv_slot_inputs *in) {
    check_indexer_factors(check, &in->q, &in->k, &in->weights, FV_HALVES);
    fv_check_tensor(check, "indices", &in->indices, "T, K", FV_INTEGERS, FV_INPUT);
    fv_check_tensor(check, "lengths", &in->lengths, "T", FV_INTEGERS, FV_OPTIONAL);
    check_scale(check, in->scale);
}

void fv_check_slot_gradients(fv_check *check, const fv_slot_inputs *in, fv_tensor *factors, fv_tensor *dq,
                             fv_tensor *dk, fv_tensor *d_weights) {
    unsigned float32 = FV_TYPE(FV_FLOAT32), own = fv_type_of(&in->q);
    fv_check_tensor(check, "factors", factors, "T", float32, FV_OPTIONAL);
    fv_check_tensor(check, "dq", dq, "T, Hi, Di", own, FV_OUTPUT | FV_ROWS);
    fv_check_tensor(check, "dk", dk, "N, Di", own | float32, FV_OUTPUT | FV_ROWS);
    fv_check_tensor(check, "d_weights", d_weights, "T, Hi", FV_FLOATS, FV_OUTPUT);
}

static void check_block_scales(fv_check *check, fv_indexer_inputs *in) {
    const unsigned types = FV_TYPE(FV_FLOAT8_E8M0) | FV_TYPE(FV_UINT8);
    if (check->status != FV_OK || !(fv_present(&in->q_block_scale) || fv_present(&in->k_block_scale))) return;
    fv_check_that(check, fv_present(&in->q_block_scale) && fv_present(&in->k_block_scale),
                  "q_block_scale and k_block_scale must be given together, got only %s_block_scale",
                  fv_present(&in->q_block_scale) ? "q" : "k");
    fv_check_that(check, in->q.dtype == FV_FLOAT8_E4M3, "q must be %s with block scales, got %s",
                  fv_dtype_name(FV_FLOAT8_E4M3), fv_dtype_name(in->q.dtype));
    fv_check_tensor(check, "q_block_scale", &in->q_block_scale, "T, Hi, Di/32", types, FV_INPUT);
    fv_check_axis(check, "Di/32", FV_INDEX_DIM / 32, FV_INDEX_DIM / 32, 1);
    fv_check_tensor(check, "k_block_scale", &in->k_block_scale, "N, Di/32", types, FV_INPUT);
}

void fv_check_indexer_inputs(fv_check *check, fv_indexer_inputs *in) {
    check_indexer_factors(check, &in->q, &in->k, &in->weights, FV_HALVES | FV_TYPE(FV_FLOAT8_E4M3));
    check_block_scales(check, in);
    fv_check_tensor(check, "k_scale", &in->k_scale, "N", FV_FLOATS, FV_OPTIONAL);
    fv_check_tensor(check, "starts", &in->starts, "T", FV_INTEGERS, FV_OPTIONAL);
    fv_check_tensor(check, "ends", &in->ends, "T", FV_INTEGERS, FV_OPTIONAL);
    check_scale(check, in->scale);
}

void fv_check_selection(fv_check *check, fv_selection *out) {
    fv_check_tensor(check, "out.indices", &out->indices, "T, topk", FV_TYPE(FV_INT32), FV_OUTPUT);
    fv_check_axis(check, "topk", 0, FV_MAX_TOPK, 1);
    fv_check_tensor(check, "out.lengths", &out->lengths, "T", FV_TYPE(FV_INT32), FV_OUTPUT);
    fv_check_tensor(check, "out.scores", &out->scores, "T, topk", FV_TYPE(FV_FLOAT32),
                    FV_OUTPUT | FV_OPTIONAL);
}
