/* The warpgroup that adds the key warps' strips to repeatable sums. See sm90.cu and fixed_point.cuh.
 *
 * A lane adds 8 bytes at a time, so a whole line needs 16 lanes, but a product leaves it in one quad. A strip
 * therefore passes through shared memory, scaled and in bfloat16. There is room for two. Every
 * number in it is small; see sm90_fixed_adds.cuh. */
#pragma once

#include "gpu/ptx/address.cuh"
#include "ops/attention_backward/sm90_strips.cuh"

enum {
    NO_MORE_TILES = -1,
    MOST_ADDED_KEYS = 1 << 25 /* their half strips are counted in 32 bits */
};

/* A key thread's part of a strip is two chunks. Pair n of it is of its key n % 2. The gap puts lanes that
 * read together in different banks. */
FV_DEVICE constexpr uint32_t chunk_offset(int strip, int half) {
    return strip % 2 * FV_WARPGROUP * FV_CHUNK_BYTES + half * (FV_PANEL_BYTES / 2 + STAGING_GAP);
}

/* Floats near 1.5 * 2^23 are consecutive integers, and so are their bits. */
FV_DEVICE fv_word plain_word(uint32_t pair) {
    const float zero = 0x1.8p23f;
    auto both = [](float low, float high) {
        return (fv_word)__float_as_uint(high) << 32 | __float_as_uint(low);
    };
    float2 x = fv_unpack<FV_BFLOAT16>(pair);
    return both(x.x + zero, x.y + zero) - both(zero, zero);
}

/* A thread's pairs n and n + 1 of the strip in a slot. After the last two, the slot is free. */
FV_DEVICE uint2 read_pairs(backward_shared *sh, uint32_t from, int slot, int n) {
    uint2 pairs = *(const uint2 *)(sh->strips + from + chunk_offset(slot, 0) + n * 4 * FV_CHUNK_BYTES);
    if (n == 6) fv_barrier_arrive(SLOT_FREE + slot, 2 * FV_WARPGROUP);
    return pairs;
}

/* The key warps leave out panels that have no columns. D / 64 follows the last. */
template <int D, bool NARROW>
FV_DEVICE int panel_after(const backward_params *p, int panel) {
    if (!NARROW || panel == FV_VALUE_PANELS || panel_has<NARROW>(p, panel + 1, 0)) return panel + 1;
    return FV_VALUE_PANELS + !panel_has<NARROW>(p, FV_VALUE_PANELS, 0);
}

template <int D, bool NARROW>
FV_DEVICE void run_adders(const backward_params *p, backward_shared *sh) {
    constexpr int PANELS = D / FV_PANEL_COLUMNS, UNIT = STRIP_COLUMNS / 2;
    /* At D 576 that would leave no registers to read ahead with. Rows are then counted in half strips, and
     * change as they are used, which stops the compiler from keeping their addresses. */
    constexpr bool KEEPS_ADDRESSES = D == FV_VALUE_DIM;
    for (int slot = 0; slot < 2; slot++) fv_barrier_arrive(SLOT_FREE + slot, 2 * FV_WARPGROUP);
    for (;;) {
        /* A half of the warp has whole lines, of keys n / 2 * 2 + n % 2 * 8, plus 1 in the upper half. */
        uint32_t thread = fv_kept(threadIdx.x % FV_WARPGROUP), pair = thread % 16,
                 first_key = thread / 32 * 16 + thread / 16 % 2;
        uint32_t from = fv_kept((thread / 32 * 32 + thread / 16 % 2 * 4 + pair % 4) * FV_CHUNK_BYTES +
                                pair / 4 % 2 * 8 + chunk_offset(0, pair / 8));
        fv_barrier_sync(SLOT_FULL, 2 * FV_WARPGROUP);
        int which = fv_uniform(sh->adding);
        if (which == NO_MORE_TILES) return;
        int32_t rows[8];
#pragma unroll
        for (int n = 0; n < 8; n++)
            rows[n] = sh->order[which].keys[first_key + n / 2 * 2 + n % 2 * 8] *
                      (KEEPS_ADDRESSES ? 1 : row_columns<D, NARROW>(p) / UNIT);
        uint2 ahead = read_pairs(sh, from, 0, 0);
        float *sums = p->sums.keys.rows + 2 * pair;
#pragma unroll 1
        for (int panel = 0, next_panel; panel < PANELS; panel = next_panel) {
            next_panel = panel_after<D, NARROW>(p, panel);
            /* What moves a row on after each of the panel's strips. */
            const int steps[2] = {
                2, (panel_start<NARROW>(p, next_panel) - panel_start<NARROW>(p, panel)) / UNIT - 2};
#pragma unroll
            for (int n = 0; n < 16; n += 2) {
                /* The next pairs are read first, or the memory queue would be empty when they come. */
                const uint32_t pairs[2] = {ahead.x, ahead.y};
                int next = (n + 2) % 16;
                if (next || next_panel < PANELS) {
                    if (next % 8 == 0) fv_barrier_sync(SLOT_FULL + next / 8, 2 * FV_WARPGROUP);
                    ahead = read_pairs(sh, from, next / 8, next % 8);
                }
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    int32_t *row = &rows[n % 8 + i];
                    float *to = KEEPS_ADDRESSES
                                    ? fv_row_here<D * sizeof(float)>(sums, *row) + n / 8 * STRIP_COLUMNS
                                    : fv_row_here<UNIT * sizeof(float)>(sums, *row);
                    if (!KEEPS_ADDRESSES) *row += steps[n / 8];
                    /* Past a panel's columns, zeros go to the sums that follow. */
                    bool exists = panel_has<NARROW>(p, panel, n / 8 * STRIP_COLUMNS + 2 * (int)pair);
                    fv_add_word((fv_word *)to, plain_word(exists ? pairs[i] : 0));
                }
                __syncwarp();
            }
            if (KEEPS_ADDRESSES) sums += 2 * STRIP_COLUMNS;
        }
    }
}
