/* The library's operators as data: each one's functions, and where the fields of its argument struct lie. */
#pragma once

#include "foveal/foveal.h"

typedef enum { FIELD_TENSOR, FIELD_FLOAT, FIELD_INT32, FIELD_INT64, FIELD_SIZE } field_kind;

typedef struct {
    const char *name;
    size_t offset;
    field_kind kind;
} field;

typedef union {
    size_t size;
    fv_attention_forward_args attention_forward;
    fv_attention_backward_args attention_backward;
    fv_indexer_topk_args indexer_topk;
    fv_indexer_scores_args indexer_scores;
    fv_topk_args topk;
    fv_grouped_gemm_args grouped_gemm;
    fv_grouped_glu_backward_args grouped_glu_backward;
    fv_grouped_wgrad_args grouped_wgrad;
    fv_attention_mass_args attention_mass;
    fv_slot_scores_args slot_scores;
    fv_indexer_loss_args indexer_loss;
    fv_slot_scores_backward_args slot_scores_backward;
    fv_indexer_loss_backward_args indexer_loss_backward;
    fv_dense_indexer_loss_args dense_indexer_loss;
    fv_dense_lse_args dense_lse;
    fv_dense_mass_args dense_mass;
    fv_indexer_scores_backward_args indexer_scores_backward;
    fv_normalize_rows_args normalize_rows;
    fv_kl_gradient_args kl_gradient;
    fv_compressor_forward_args compressor_forward;
    fv_compressor_backward_args compressor_backward;
    fv_entry_layout_args entry_layout;
    fv_amax_args amax;
    fv_quantize_args quantize;
    fv_quantize_twice_args quantize_twice;
    fv_dequantize_args dequantize;
    fv_hadamard_transform_args hadamard_transform;
    fv_block_scales_args block_scales;
    fv_quantize_rows_args quantize_rows;
    fv_key_ranges_args key_ranges;
    fv_compact_indices_args compact_indices;
} any_args;

typedef struct {
    const char *name;
    size_t args_size;
    fv_status (*plan)(const any_args *args, fv_plan *plan);
    fv_status (*run)(const any_args *args, void *work, size_t bytes, void *stream);
    const field *fields;
    int field_count;
} op_entry;

/* Ends with NULL. */
extern const op_entry *const op_entries[];
