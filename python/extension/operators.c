#include "operators.h"

/* The arguments of these macros are paths of members, which cannot stand in parentheses. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define KIND_OF(member)                                                                                      \
    _Generic(((any_args *)NULL)->member, fv_tensor                                                           \
             : FIELD_TENSOR, float                                                                           \
             : FIELD_FLOAT, int32_t                                                                          \
             : FIELD_INT32, int64_t                                                                          \
             : FIELD_INT64, size_t                                                                           \
             : FIELD_SIZE)
#define NAMED(name, member)                                                                                  \
    { name, offsetof(any_args, member), KIND_OF(member) }
#define FIELD(group, member) NAMED(#member, group.member)

#define ATTENTION_INPUTS(op)                                                                                 \
    FIELD(op.in, q), FIELD(op.in, kv), FIELD(op.in, indices), FIELD(op.in, lengths), FIELD(op.in, sink),     \
        FIELD(op.in, scale), FIELD(op.in, starts), FIELD(op.in, ends), FIELD(op.in, window_kv),              \
        FIELD(op.in, window_starts), FIELD(op.in, window_ends), FIELD(op.in, window)
#define INDEXER_INPUTS(op)                                                                                   \
    FIELD(op.in, q), FIELD(op.in, k), FIELD(op.in, weights), FIELD(op.in, k_scale), FIELD(op.in, starts),    \
        FIELD(op.in, ends), FIELD(op.in, scale)
#define SLOT_INPUTS(op)                                                                                      \
    FIELD(op.in, q), FIELD(op.in, k), FIELD(op.in, weights), FIELD(op.in, indices), FIELD(op.in, lengths),   \
        FIELD(op.in, scale)
#define COMPRESSOR_INPUTS(op)                                                                                \
    FIELD(op.in, values), FIELD(op.in, gates), FIELD(op.in, bias), FIELD(op.in, cu_seqlens),                 \
        FIELD(op.in, cu_entries), FIELD(op.in, seqlen), FIELD(op.in, overlap)
#define BLOCK_SCALES(op) FIELD(op.in, q_block_scale), FIELD(op.in, k_block_scale)
#define SELECTION(op)                                                                                        \
    NAMED("out_indices", op.out.indices), NAMED("out_lengths", op.out.lengths),                              \
        NAMED("out_scores", op.out.scores)
#define OPERAND(op, x)                                                                                       \
    NAMED(#x, op.in.x.data), NAMED(#x "_scales", op.in.x.scales),                                            \
        NAMED(#x "_global_scale", op.in.x.global_scale), NAMED(#x "_block_length", op.in.x.block_length)
#define GROUPED_INPUTS(op) OPERAND(op, a), OPERAND(op, b), FIELD(op.in, ends), FIELD(op.in, scratch_limit)
#define UNQUANTIZED(part)                                                                                    \
    FIELD(part, x), FIELD(part, ends), FIELD(part, hadamard), FIELD(part, hadamard_signs)
#define QUANTIZED(prefix, part)                                                                              \
    NAMED(prefix "data", part.data), NAMED(prefix "scales", part.scales),                                    \
        NAMED(prefix "global_scale", part.global_scale), NAMED(prefix "block_length", part.block_length),    \
        NAMED(prefix "plain_scales", part.plain_scales), NAMED(prefix "ragged", part.ragged)
#define EXPERT_ADDRESSES(op)                                                                                 \
    NAMED("b_addresses", op.b_addresses.data), NAMED("b_scale_addresses", op.b_addresses.scales)
#define ACTIVATION(op)                                                                                       \
    NAMED("activation", op.activation.kind), FIELD(op.activation, interleaved),                              \
        FIELD(op.activation, gate_min), FIELD(op.activation, gate_max), FIELD(op.activation, up_min),        \
        FIELD(op.activation, up_max), FIELD(op.activation, sharpness), FIELD(op.activation, up_offset)
// NOLINTEND(bugprone-macro-parentheses)

#define OPERATOR(op, ...)                                                                                    \
    static fv_status plan_##op(const any_args *args, fv_plan *plan) {                                        \
        return fv_##op##_plan(&args->op, plan);                                                              \
    }                                                                                                        \
    static fv_status run_##op(const any_args *args, void *work, size_t bytes, void *stream) {                \
        return fv_##op(&args->op, work, bytes, stream);                                                      \
    }                                                                                                        \
    static const field op##_fields[] = {__VA_ARGS__};                                                        \
    static const op_entry op##_entry = {                                                                     \
        #op, sizeof(fv_##op##_args), plan_##op, run_##op, op##_fields, sizeof op##_fields / sizeof(field)}

OPERATOR(attention_forward, ATTENTION_INPUTS(attention_forward), FIELD(attention_forward, out),
         FIELD(attention_forward, lse), FIELD(attention_forward, mass), FIELD(attention_forward, max_logits),
         FIELD(attention_forward, prefix_lse), FIELD(attention_forward, prefix),
         FIELD(attention_forward, positive_empty));

OPERATOR(attention_backward, ATTENTION_INPUTS(attention_backward), FIELD(attention_backward, out),
         FIELD(attention_backward, lse), FIELD(attention_backward, dout), FIELD(attention_backward, dq),
         FIELD(attention_backward, dkv), FIELD(attention_backward, d_sink),
         FIELD(attention_backward, d_window_kv), FIELD(attention_backward, scratch_limit),
         FIELD(attention_backward, deterministic), FIELD(attention_backward, mass));

OPERATOR(indexer_topk, INDEXER_INPUTS(indexer_topk), BLOCK_SCALES(indexer_topk), SELECTION(indexer_topk));

OPERATOR(indexer_scores, INDEXER_INPUTS(indexer_scores), BLOCK_SCALES(indexer_scores),
         FIELD(indexer_scores, scores), FIELD(indexer_scores, local), FIELD(indexer_scores, ranges_only));

OPERATOR(topk, FIELD(topk, scores), FIELD(topk, lengths), SELECTION(topk), FIELD(topk, starts),
         FIELD(topk, signed_zeros));

OPERATOR(attention_mass, ATTENTION_INPUTS(attention_mass), FIELD(attention_mass, lse),
         FIELD(attention_mass, mass));

OPERATOR(slot_scores, SLOT_INPUTS(slot_scores), FIELD(slot_scores, scores));

OPERATOR(indexer_loss, FIELD(indexer_loss, scores), FIELD(indexer_loss, mass), FIELD(indexer_loss, indices),
         FIELD(indexer_loss, lengths), FIELD(indexer_loss, keys), FIELD(indexer_loss, loss),
         FIELD(indexer_loss, total), FIELD(indexer_loss, d_scores));

OPERATOR(slot_scores_backward, SLOT_INPUTS(slot_scores_backward), FIELD(slot_scores_backward, d_scores),
         FIELD(slot_scores_backward, factors), FIELD(slot_scores_backward, dq),
         FIELD(slot_scores_backward, dk), FIELD(slot_scores_backward, d_weights),
         FIELD(slot_scores_backward, deterministic));

OPERATOR(indexer_loss_backward, SLOT_INPUTS(indexer_loss_backward), FIELD(indexer_loss_backward, mass),
         FIELD(indexer_loss_backward, factors), FIELD(indexer_loss_backward, dq),
         FIELD(indexer_loss_backward, dk), FIELD(indexer_loss_backward, d_weights),
         FIELD(indexer_loss_backward, deterministic), FIELD(indexer_loss_backward, loss));

OPERATOR(grouped_gemm, GROUPED_INPUTS(grouped_gemm), EXPERT_ADDRESSES(grouped_gemm), ACTIVATION(grouped_gemm),
         FIELD(grouped_gemm, bias), FIELD(grouped_gemm, row_scale), FIELD(grouped_gemm, bias_scale),
         FIELD(grouped_gemm, prob), FIELD(grouped_gemm, out), FIELD(grouped_gemm, pre),
         FIELD(grouped_gemm, amax));

OPERATOR(grouped_glu_backward, GROUPED_INPUTS(grouped_glu_backward), EXPERT_ADDRESSES(grouped_glu_backward),
         ACTIVATION(grouped_glu_backward), FIELD(grouped_glu_backward, pre),
         FIELD(grouped_glu_backward, pre_scale), FIELD(grouped_glu_backward, row_scale),
         FIELD(grouped_glu_backward, prob), FIELD(grouped_glu_backward, d_pre),
         FIELD(grouped_glu_backward, d_prob), FIELD(grouped_glu_backward, out),
         FIELD(grouped_glu_backward, amax));

OPERATOR(grouped_wgrad, GROUPED_INPUTS(grouped_wgrad), FIELD(grouped_wgrad, out),
         FIELD(grouped_wgrad, out_addresses), FIELD(grouped_wgrad, accumulate), FIELD(grouped_wgrad, ragged));

OPERATOR(dense_indexer_loss, ATTENTION_INPUTS(dense_indexer_loss), FIELD(dense_indexer_loss, index_q),
         FIELD(dense_indexer_loss, index_k), FIELD(dense_indexer_loss, weights),
         FIELD(dense_indexer_loss, index_scale), FIELD(dense_indexer_loss, lse),
         FIELD(dense_indexer_loss, mass), FIELD(dense_indexer_loss, max_keys),
         FIELD(dense_indexer_loss, scratch_limit), FIELD(dense_indexer_loss, loss),
         FIELD(dense_indexer_loss, dq), FIELD(dense_indexer_loss, dk), FIELD(dense_indexer_loss, d_weights),
         FIELD(dense_indexer_loss, gradient_scale), FIELD(dense_indexer_loss, accumulate));

OPERATOR(dense_lse, ATTENTION_INPUTS(dense_lse), FIELD(dense_lse, lse));

OPERATOR(dense_mass, ATTENTION_INPUTS(dense_mass), FIELD(dense_mass, lse), FIELD(dense_mass, mass),
         FIELD(dense_mass, local), FIELD(dense_mass, ranges_only), FIELD(dense_mass, outside));

OPERATOR(indexer_scores_backward, INDEXER_INPUTS(indexer_scores_backward),
         FIELD(indexer_scores_backward, d_scores), FIELD(indexer_scores_backward, dq),
         FIELD(indexer_scores_backward, dk), FIELD(indexer_scores_backward, d_weights),
         FIELD(indexer_scores_backward, local), FIELD(indexer_scores_backward, accumulate));

OPERATOR(normalize_rows, FIELD(normalize_rows, values), FIELD(normalize_rows, lengths),
         FIELD(normalize_rows, totals), FIELD(normalize_rows, shares), FIELD(normalize_rows, logits));

OPERATOR(kl_gradient, FIELD(kl_gradient, target), FIELD(kl_gradient, predicted), FIELD(kl_gradient, sums),
         FIELD(kl_gradient, lse), FIELD(kl_gradient, lengths), FIELD(kl_gradient, factor),
         FIELD(kl_gradient, scale), FIELD(kl_gradient, d_logits));

OPERATOR(compressor_forward, COMPRESSOR_INPUTS(compressor_forward), FIELD(compressor_forward, entries));

OPERATOR(compressor_backward, COMPRESSOR_INPUTS(compressor_backward), FIELD(compressor_backward, d_entries),
         FIELD(compressor_backward, d_values), FIELD(compressor_backward, d_gates),
         FIELD(compressor_backward, d_bias));

OPERATOR(entry_layout, FIELD(entry_layout, cu_seqlens), FIELD(entry_layout, ratio),
         FIELD(entry_layout, cu_entries), FIELD(entry_layout, positions));

OPERATOR(amax, UNQUANTIZED(amax.in), FIELD(amax, amax));

OPERATOR(quantize, UNQUANTIZED(quantize.in), FIELD(quantize, encode_scale), QUANTIZED("", quantize.out),
         FIELD(quantize, padded_ends));

OPERATOR(quantize_twice, UNQUANTIZED(quantize_twice.in), FIELD(quantize_twice, encode_scale),
         QUANTIZED("", quantize_twice.out), FIELD(quantize_twice, padded_ends),
         QUANTIZED("swapped_", quantize_twice.swapped));

OPERATOR(dequantize, QUANTIZED("", dequantize.in), UNQUANTIZED(dequantize.out));

OPERATOR(hadamard_transform, FIELD(hadamard_transform, x), FIELD(hadamard_transform, signs),
         FIELD(hadamard_transform, out));

OPERATOR(block_scales, FIELD(block_scales, plain), FIELD(block_scales, blocked),
         FIELD(block_scales, inverse));

OPERATOR(quantize_rows, FIELD(quantize_rows, x), FIELD(quantize_rows, power_of_two),
         FIELD(quantize_rows, data), FIELD(quantize_rows, scales));

OPERATOR(key_ranges, FIELD(key_ranges, cu_seqlens_q), FIELD(key_ranges, cu_seqlens_k),
         FIELD(key_ranges, q_causal_offsets), FIELD(key_ranges, seqlen_q), FIELD(key_ranges, seqlen_k),
         FIELD(key_ranges, ratio), FIELD(key_ranges, bidirectional), FIELD(key_ranges, starts),
         FIELD(key_ranges, ends));

OPERATOR(compact_indices, FIELD(compact_indices, indices), FIELD(compact_indices, lengths),
         FIELD(compact_indices, starts), FIELD(compact_indices, ends), FIELD(compact_indices, local),
         FIELD(compact_indices, out_indices), FIELD(compact_indices, out_lengths),
         FIELD(compact_indices, keep_slots), FIELD(compact_indices, out_local));

const op_entry *const op_entries[] = {&attention_forward_entry,
                                      &attention_backward_entry,
                                      &indexer_topk_entry,
                                      &indexer_scores_entry,
                                      &topk_entry,
                                      &grouped_gemm_entry,
                                      &grouped_glu_backward_entry,
                                      &grouped_wgrad_entry,
                                      &attention_mass_entry,
                                      &slot_scores_entry,
                                      &indexer_loss_entry,
                                      &slot_scores_backward_entry,
                                      &indexer_loss_backward_entry,
                                      &dense_indexer_loss_entry,
                                      &dense_lse_entry,
                                      &dense_mass_entry,
                                      &indexer_scores_backward_entry,
                                      &normalize_rows_entry,
                                      &kl_gradient_entry,
                                      &compressor_forward_entry,
                                      &compressor_backward_entry,
                                      &entry_layout_entry,
                                      &amax_entry,
                                      &quantize_entry,
                                      &quantize_twice_entry,
                                      &dequantize_entry,
                                      &hadamard_transform_entry,
                                      &block_scales_entry,
                                      &quantize_rows_entry,
                                      &key_ranges_entry,
                                      &compact_indices_entry,
                                      NULL};
