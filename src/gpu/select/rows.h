/* Selection from rows of scores in memory, and the splitting of rows that are too few to fill the GPU. */
#pragma once

#include "core/backend.h"
#include "foveal/selection.h"

/* Each row is cut into `parts`. Part p of row t selects into row t * parts + p of `out`. */
typedef struct {
    int parts;
    fv_selection out;
} fv_split;

/* The number of parts that ends soonest when `items` pieces of work, over `keys` each, run `at_once` at a
 * time. Each part costs as much again as `overhead` keys. */
int fv_count_parts(int64_t items, int64_t at_once, int64_t keys, int64_t overhead, int64_t most);

/* What fv_select keeps for its parts' selections, at most. */
enum { FV_SELECT_PART_BYTES = 48 << 20 };

/* The most parts whose selections fit in the workspace. */
int64_t fv_most_parts(const fv_selection *out, int64_t bytes);

/* With one part, that is `out` itself and takes no workspace. */
fv_split fv_split_rows(const fv_selection *out, int parts, fv_arena *arena);

/* Selects from the parts' selections. */
fv_status fv_merge_parts(const fv_split *split, const fv_selection *out, const fv_call *call);

/* These take fv_topk_args. */
size_t fv_select_workspace(const void *args, const fv_device *device);
fv_status fv_select(const void *args, const fv_call *call);
