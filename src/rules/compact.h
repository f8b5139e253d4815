/* Which slots of a row survive compaction, and under which ids. */
#pragma once

#include "rules/slots.h"

typedef struct {
    int64_t row;
    int32_t length;
    fv_range keys;
} fv_compact_row;

FV_RULE fv_compact_row fv_start_compact_row(const fv_compact_indices_args *a, int64_t row) {
    fv_compact_row r = {row, fv_row_length(&a->lengths, row, a->indices.shape[1]),
                        fv_row_range(&a->starts, &a->ends, row, FV_MAX_EXTENT)};
    return r;
}

/* The slot's global id, or FV_DEAD. */
FV_RULE int32_t fv_compact_slot(const fv_compact_indices_args *a, fv_compact_row r, int32_t slot) {
    /* Unsigned, so that ids before the start wrap round to large ones and none overflows. */
    uint64_t id = (uint64_t)fv_slot_id(&a->indices, r.row, slot, r.length);
    uint64_t local = a->local ? id : id - (uint64_t)r.keys.start;
    return local < (uint64_t)(r.keys.end - r.keys.start) ? r.keys.start + (int32_t)local : FV_DEAD;
}
