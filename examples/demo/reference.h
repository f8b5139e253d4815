/* The operators in float64, a row at a time, straight from their definitions. */
#pragma once

#include <foveal/foveal.h>

/* Sums for a relative L2 error. */
typedef struct {
    double difference, size;
} error_sum;

double relative_error(error_sum error);

typedef struct {
    error_sum scores, out, dq, dkv;
    int wrong_ids; /* those out of order or range, or clearly worse than a key that was left out */
} errors;

/* `args` has starts of 0, and has been run with out.scores. */
void compare_selection(const fv_indexer_topk_args *args, const int64_t *rows, int count, errors *e);

/* Compares the rows of out and dq, and all of `dkv_of_rows`, which has the gradient from those rows alone. */
void compare_attention(const fv_attention_backward_args *args, const fv_tensor *dkv_of_rows,
                       const int64_t *rows, int count, errors *e);
