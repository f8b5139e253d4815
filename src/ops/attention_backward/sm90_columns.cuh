/* Where a row's columns lie in the panels. See sm90.cu.
 *
 * A NARROW kernel takes other shapes in the layout of D 576: the values start in the first panel, and up to
 * 64 more columns lie in the last. The keys have zeros between the two. */
#pragma once

#include "gpu/ptx/address.cuh"
#include "ops/attention_backward/sm90_state.cuh"

template <int D, bool NARROW>
FV_DEVICE int row_columns(const backward_params *p) {
    return NARROW ? (int)p->a.in.q.shape[2] : D;
}

template <bool NARROW>
FV_DEVICE int panel_start(const backward_params *p, int panel) {
    return NARROW && panel == FV_VALUE_PANELS ? (int)p->a.out.shape[2] : panel * FV_PANEL_COLUMNS;
}

template <bool NARROW>
FV_DEVICE bool panel_has(const backward_params *p, int panel, int column) {
    int end = (int)(panel == FV_VALUE_PANELS ? p->a.in.q : p->a.out).shape[2];
    return !NARROW || column < end - panel_start<NARROW>(p, panel);
}

template <int D, bool NARROW>
FV_DEVICE float *row_of_sums(const backward_params *p, float *sums, int32_t key) {
    if constexpr (NARROW) return sums + (int64_t)key * row_columns<D, NARROW>(p);
    return fv_row_here<D * sizeof(float)>(sums, key);
}
