/* What Hopper's pass by query leaves for its pass by key, for a batch of groups.
 *
 * A key's addend from a token is  d_score * sum of weight * q over the heads whose product is positive.  So
 * 16 bytes, and the group's weighted q, stand for 512 bytes of dk. */
#pragma once

#include "ops/slot_scores_backward/gpu_rows.cuh"

/* A block of the pass by key holds the sums of one range of keys, in one slice of their columns. */
enum { RANGE_KEYS = 1408, SLICE_COLUMNS = 32, SLICES = FV_INDEX_DIM / SLICE_COLUMNS };

/* A slice of a group's weighted q is half a panel, with a row for each column of q. */
enum { SLICE_BYTES = SLICE_COLUMNS * FV_PANEL_ROW_BYTES };

/* Bit 14 alone is the number 2 in either type, and bit 13 is smaller by this power of two. They stand for
 * rows with j of 1 and 0, so the latter's weighted q is larger by as much. */
template <int TYPE>
static constexpr int LOWER_BIT_SHIFT = TYPE == FV_FLOAT16 ? 8 : 64;

/* A group has one for each key that it names, in ascending order. */
struct alignas(16) key_record {
    struct {
        uint32_t positive; /* the half's row 16 * s + 8 * j + 2 * c + e has bit 16 * e + 8 * s + 2 * c + j */
        /* The upper three bytes of a float. The two halves' low bytes are the key's place in its range, and
         * are too slight to be worth clearing. A half that adds nothing has no bits, or no weighted q. */
        uint32_t gradient;
    } halves[2];
};

FV_DEVICE key_record make_record(uint2 positive, float first, float second, uint32_t key) {
    uint32_t place = key % RANGE_KEYS;
    return {{{positive.x, __byte_perm(__float_as_uint(first), place, 0x3214)},
             {positive.y, __byte_perm(__float_as_uint(second), place, 0x3215)}}};
}

FV_DEVICE uint4 record_words(const key_record &r) {
    return make_uint4(r.halves[0].positive, r.halves[0].gradient, r.halves[1].positive, r.halves[1].gradient);
}

FV_DEVICE uint32_t record_place(const key_record &r) {
    return __byte_perm(r.halves[0].gradient, r.halves[1].gradient, 0x40) & 0xffff;
}

FV_DEVICE float record_gradient(const key_record &r, int half) {
    return __uint_as_float(r.halves[half].gradient);
}

/* Numbers from `total - before_end` to `end`, in a form that starts as zeros and grows by atomicMax. */
struct span {
    int32_t before_end, end;
};

FV_DEVICE void widen(span *s, int32_t number, int32_t total) {
    atomicMax(&s->before_end, total - number), atomicMax(&s->end, number + 1);
}

/* Starts as zeros. A span of groups for each range follows it. */
struct batch_summary {
    unsigned long long visits, records; /* a visit is a group with records in a range */
    span ranges;
    int32_t tickets;
};

struct record_batch {
    key_record *records; /* `capacity` for each group */
    char *weighted_q;    /* SLICES slices for each group */
    int32_t *starts;     /* [ranges + 1][groups]: where a range's records start among a group's */
    batch_summary *summary;
    int32_t groups, ranges, capacity;
};

FV_RULE span *visitors(const record_batch *b, int range) { return (span *)(b->summary + 1) + range; }

/* The float32 sums of dk. Repeatable ones have several copies, so that fewer blocks wait for each other. */
struct slice_sums {
    float *rows;    /* [copies][keys][FV_INDEX_DIM] */
    int32_t *turns; /* [copies][ranges][SLICES], zeros at a batch's start; NULL if any order will do */
    int32_t keys, copies;
};

enum { SWEEPING_BLOCKS = 3 }; /* on a multiprocessor */

/* What the pass from the mass needs beside its batch. Each block has two rows of findings and of totals. */
struct mass_pass {
    float *loss;
    uint2 *findings; /* `width` to a row */
    float *totals;   /* `capacity` to a row, for keys that a token repeats */
    int32_t blocks, width;
};

fv_status fv_sweep_groups(const row_groups *g, const record_batch *batch, const mass_pass *pass,
                          const fv_call *call);
fv_status fv_record_groups(const row_groups *g, const record_batch *batch, const fv_call *call);
fv_status fv_add_records(const row_groups *g, const record_batch *batch, const slice_sums *sums,
                         const fv_call *call);
fv_status fv_finish_slices(const slice_sums *sums, const fv_tensor *dk, const fv_call *call);
