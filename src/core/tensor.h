/* Facts about a tensor's layout. */
#pragma once

#include "rules/base.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FV_ROW_ALIGNMENT 16

/* NULL for a number that is no fv_dtype. */
const char *fv_dtype_name(int32_t dtype);

int64_t fv_element_count(const fv_tensor *t);
bool fv_is_contiguous(const fv_tensor *t);

/* Whether the last axis is contiguous and, on a GPU, every row is aligned for 16-byte loads. */
bool fv_has_dense_rows(const fv_tensor *t);

/* Where element number `index`, counted in row-major order, lies. */
FV_RULE int64_t fv_element_offset(const fv_tensor *t, int64_t index) {
    int64_t offset = 0;
    for (int axis = t->ndim - 1; axis >= 0; axis--) {
        offset += index % t->shape[axis] * t->stride[axis];
        index /= t->shape[axis];
    }
    return offset;
}

#ifdef __cplusplus
}
#endif
