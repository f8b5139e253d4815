/* Which keys a query sees. Tables and offsets may hold anything: the range is always within
 * [0, FV_MAX_EXTENT], and no step overflows. */
#pragma once

#include "rules/slots.h"

/* clamp(floor((offset + query + 1) / ratio), 0, keys), for 0 <= query, keys, ratio <= FV_MAX_EXTENT */
FV_RULE int32_t fv_visible_keys(int64_t offset, int64_t query, int64_t ratio, int64_t keys) {
    const int64_t far = (int64_t)1 << 62; /* beyond ratio * keys */
    return (int32_t)fv_clamp((fv_clamp(offset, -far, far) + query + 1) / ratio, 0, keys);
}

typedef struct {
    int64_t index; /* -1 for a row in no segment */
    int32_t first_query;
    fv_range keys;
} fv_segment;

FV_RULE int32_t fv_table_entry(const fv_tensor *table, int64_t i) {
    return fv_load_bound(table, i, 0, FV_MAX_EXTENT);
}

FV_RULE fv_segment fv_segment_of_row(const fv_key_ranges_args *a, int64_t row) {
    fv_segment segment = {-1, 0, {0, 0}};
    if (!fv_present(&a->cu_seqlens_q)) {
        segment.index = row / a->seqlen_q;
        segment.first_query = (int32_t)(segment.index * a->seqlen_q);
        segment.keys.start = (int32_t)(segment.index * a->seqlen_k);
        segment.keys.end = (int32_t)(segment.keys.start + a->seqlen_k);
        return segment;
    }
    /* Entry `low` is at or before the row and entry `high` is after it, even if the table is out of order. */
    int64_t low = 0, high = a->cu_seqlens_q.shape[0] - 1;
    if (row < fv_table_entry(&a->cu_seqlens_q, low) || row >= fv_table_entry(&a->cu_seqlens_q, high))
        return segment;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (fv_table_entry(&a->cu_seqlens_q, middle) <= row)
            low = middle;
        else
            high = middle;
    }
    segment.index = low;
    segment.first_query = fv_table_entry(&a->cu_seqlens_q, low);
    segment.keys.start = fv_table_entry(&a->cu_seqlens_k, low);
    segment.keys.end = (int32_t)fv_max(fv_table_entry(&a->cu_seqlens_k, high), segment.keys.start);
    return segment;
}

FV_RULE void fv_write_key_range(const fv_key_ranges_args *a, int64_t row) {
    fv_segment segment = fv_segment_of_row(a, row);
    fv_range range = segment.keys;
    if (segment.index >= 0 && !a->bidirectional) {
        const fv_tensor *offsets = &a->q_causal_offsets;
        int64_t offset =
            fv_present(offsets) ? fv_load_integer(offsets, segment.index * offsets->stride[0]) : 0;
        range.end = range.start +
                    fv_visible_keys(offset, row - segment.first_query, a->ratio, range.end - range.start);
    }
    ((int32_t *)a->starts.data)[row] = range.start;
    ((int32_t *)a->ends.data)[row] = range.end;
}
