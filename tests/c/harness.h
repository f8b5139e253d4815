/* A valid call of each operator on the CPU, in guarded memory, for tests to run or to spoil. */
#pragma once

#include <foveal/foveal.h>
#include <stdbool.h>

/* Ends the test, with a message in printf's form, unless the condition holds. */
#define EXPECT(condition, ...) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Memory that faults on any access past its end, with guard bytes before its start. */
typedef struct {
    unsigned char *data;
    size_t bytes;
} buffer;

buffer new_buffer(size_t bytes, unsigned char fill);
/* Checks the guard bytes, and frees the buffer. */
void free_buffer(buffer b);

typedef enum {
    FORWARD,
    BACKWARD,
    INDEXER_TOPK,
    INDEXER_SCORES,
    TOPK,
    KEY_RANGES,
    COMPACT,
    GROUPED_GEMM,
    GROUPED_GLU_BACKWARD,
    GROUPED_WGRAD,
    QUANTIZE,
    QUANTIZE_TWICE,
    DEQUANTIZE,
    COMPRESS,
    COMPRESS_BACKWARD,
    ENTRY_LAYOUT,
    OPERATORS
} operator_id;

typedef struct {
    const char *name; /* as in error messages */
    fv_tensor *tensor;
    bool output;
    buffer memory;
} argument;

typedef struct {
    operator_id op;
    union {
        size_t size;
        fv_attention_forward_args forward;
        fv_attention_backward_args backward;
        fv_indexer_topk_args indexer_topk;
        fv_indexer_scores_args indexer_scores;
        fv_topk_args topk;
        fv_key_ranges_args key_ranges;
        fv_compact_indices_args compact;
        fv_grouped_gemm_args gemm;
        fv_grouped_glu_backward_args glu_backward;
        fv_grouped_wgrad_args wgrad;
        fv_quantize_args quantize;
        fv_quantize_twice_args quantize_twice;
        fv_dequantize_args dequantize;
        fv_compressor_forward_args compress;
        fv_compressor_backward_args compress_backward;
        fv_entry_layout_args entry_layout;
    } args;
    argument tensors[12];
    int tensor_count;
} call;

typedef struct {
    int64_t rows, heads, dim, keys, slots;
    fv_dtype dtype;
} sizes;

extern const char *const operator_names[OPERATORS];

size_t width_of(int32_t dtype);

/* The same sizes give the same inputs. Integer inputs include values far out of range. */
void make_call(call *c, operator_id op, sizes s);
void free_call(call *c);

fv_status plan_call(operator_id op, const void *args, fv_plan *plan);
fv_status run_call(operator_id op, const void *args, void *work, size_t bytes);
size_t workspace_of(const call *c);

void fill_outputs(const call *c, unsigned char fill);
uint64_t hash_outputs(const call *c);

/* Expects a run to fail with this status and a message that holds `words`, and to write nothing. */
void expect_refusal(const call *c, void *work, size_t bytes, fv_status status, const char *words);
