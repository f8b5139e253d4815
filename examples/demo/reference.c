#include "reference.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "memory.h"

double relative_error(error_sum error) { return sqrt(error.difference / error.size); }

static void add_error(error_sum *error, double got, double expected) {
    error->difference += (got - expected) * (got - expected);
    error->size += expected * expected;
}

/* Frees `expected`. */
static void compare_rows(error_sum *error, const fv_tensor *t, int64_t first, int64_t count,
                         double *expected) {
    double *got = read_rows(t, first, count);
    for (int64_t i = 0; i < count * t->stride[0]; i++) add_error(error, got[i], expected[i]);
    free(got);
    free(expected);
}

static double *zeros(int64_t count) { return allocate(FV_CPU, (size_t)count * sizeof(double)); }

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *to, double factor, const double *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

static int64_t read_count(const fv_tensor *t, int64_t row) {
    double *value = read_rows(t, row, 1);
    int64_t count = (int64_t)*value;
    free(value);
    return count;
}

static double *index_scores(const fv_indexer_inputs *in, const double *k, int64_t row, int64_t keys) {
    double *q = read_rows(&in->q, row, 1), *weights = read_rows(&in->weights, row, 1), *scores = zeros(keys);
    for (int64_t j = 0; j < keys; j++)
        for (int64_t h = 0; h < in->q.shape[1]; h++)
            scores[j] += in->scale * weights[h] *
                         fmax(dot(q + h * FV_INDEX_DIM, k + j * FV_INDEX_DIM, FV_INDEX_DIM), 0);
    free(q);
    free(weights);
    return scores;
}

static void compare_selected_row(const fv_indexer_topk_args *args, const double *k, int64_t row, errors *e) {
    int64_t keys = read_count(&args->in.ends, row), width = args->out.indices.shape[1];
    int64_t count = keys < width ? keys : width;
    double *scores = index_scores(&args->in, k, row, keys);
    double *ids = read_rows(&args->out.indices, row, 1), *got = read_rows(&args->out.scores, row, 1);
    /* Scores closer than float32 can tell apart may come in either order. */
    double margin = 1e-5 * sqrt(dot(scores, scores, keys) / (double)keys), best_left_out = -INFINITY;
    for (int64_t j = 0, n = 0; j < keys; j++) {
        if (n < count && ids[n] == (double)j)
            n++;
        else
            best_left_out = fmax(best_left_out, scores[j]);
    }
    for (int64_t n = 0; n < count; n++) {
        bool valid = ids[n] > (n ? ids[n - 1] : -1) && ids[n] < (double)keys;
        if (valid) add_error(&e->scores, got[n], scores[(int64_t)ids[n]]);
        e->wrong_ids += !valid || scores[(int64_t)ids[n]] < best_left_out - margin;
    }
    free(scores);
    free(ids);
    free(got);
}

void compare_selection(const fv_indexer_topk_args *args, const int64_t *rows, int count, errors *e) {
    double *k = read_rows(&args->in.k, 0, args->in.k.shape[0]);
    for (int i = 0; i < count; i++) compare_selected_row(args, k, rows[i], e);
    free(k);
}

/* Turns a head's logits into p, and its dout . kv into ds. */
static void softmax_and_gradient(double *p, double *ds, int64_t count) {
    double max = -INFINITY, sum = 0;
    for (int64_t n = 0; n < count; n++) max = fmax(max, p[n]);
    for (int64_t n = 0; n < count; n++) sum += p[n] = exp(p[n] - max);
    for (int64_t n = 0; n < count; n++) p[n] /= sum;
    double delta = dot(p, ds, count);
    for (int64_t n = 0; n < count; n++) ds[n] = p[n] * (ds[n] - delta);
}

static void compare_attended_row(const fv_attention_backward_args *args, const double *kv, double *dkv,
                                 int64_t row, errors *e) {
    const int64_t heads = args->in.q.shape[1], dim = args->in.q.shape[2], value_dim = args->out.shape[2];
    const int64_t count = read_count(&args->in.lengths, row);
    const double scale = args->in.scale;
    double *q = read_rows(&args->in.q, row, 1), *dout = read_rows(&args->dout, row, 1);
    double *ids = read_rows(&args->in.indices, row, 1), *p = zeros(heads * count), *ds = zeros(heads * count);
    double *out = zeros(heads * value_dim), *dq = zeros(heads * dim);
#pragma omp parallel for
    for (int64_t n = 0; n < count; n++) {
        for (int64_t h = 0; h < heads; h++) {
            p[h * count + n] = scale * dot(q + h * dim, kv + (int64_t)ids[n] * dim, dim);
            ds[h * count + n] = dot(dout + h * value_dim, kv + (int64_t)ids[n] * dim, value_dim);
        }
    }
    for (int64_t h = 0; h < heads; h++) softmax_and_gradient(p + h * count, ds + h * count, count);
    for (int64_t n = 0; n < count; n++) {
        int64_t key = (int64_t)ids[n] * dim;
        for (int64_t h = 0; h < heads; h++) {
            add_scaled(out + h * value_dim, p[h * count + n], kv + key, value_dim);
            add_scaled(dq + h * dim, scale * ds[h * count + n], kv + key, dim);
            add_scaled(dkv + key, scale * ds[h * count + n], q + h * dim, dim);
            add_scaled(dkv + key, p[h * count + n], dout + h * value_dim, value_dim);
        }
    }
    compare_rows(&e->out, &args->out, row, 1, out);
    compare_rows(&e->dq, &args->dq, row, 1, dq);
    free(q);
    free(dout);
    free(ids);
    free(p);
    free(ds);
}

void compare_attention(const fv_attention_backward_args *args, const fv_tensor *dkv_of_rows,
                       const int64_t *rows, int count, errors *e) {
    int64_t keys = args->in.kv.shape[0];
    double *kv = read_rows(&args->in.kv, 0, keys), *dkv = zeros(keys * args->in.kv.shape[1]);
    for (int i = 0; i < count; i++) compare_attended_row(args, kv, dkv, rows[i], e);
    compare_rows(&e->dkv, dkv_of_rows, 0, keys, dkv);
    free(kv);
}
