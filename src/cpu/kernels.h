/* The CPU's inner loops. src/cpu/vector holds them, written once, and src/cpu/isa compiles them for each
 * instruction set. Operators are plain C over the table that suits the processor. */
#pragma once

#include "core/backend.h"
#include "rules/activation.h"
#include "rules/scaled_matrix.h"

/* The floats in the widest vector. Scratch arrays are padded to this, so loops over them have no tails. */
#define FV_MAX_LANES 16

/* Rows of a matrix: row i lies `stride` elements times ids[i], or times i without ids, from `data`. */
typedef struct {
    const void *data;
    int32_t dtype;
    int rows, columns;
    int64_t stride;
    const int32_t *ids;
} fv_rows;

/* Float32 scratch, with `pitch` floats from one row to the next. */
typedef struct {
    float *data;
    int rows, columns;
    int64_t pitch;
} fv_block;

/* ---- The tile GEMM ---- */

/* The parts that a matrix X can play in a product with some Y. */
enum {
    FV_LEFT = 1,   /* X * Y */
    FV_LEFT_T = 2, /* X' * Y */
    FV_RIGHT = 4,  /* Y * X */
    FV_RIGHT_T = 8 /* Y * X' */
};

/* A factor in the GEMM's own format. `step` bytes lead to the product's next row (left factor) or column
 * (right factor), and `depth_step` bytes lead along the axis that is summed. */
typedef struct {
    const char *data;
    int64_t step, depth_step;
    int fold; /* if not 0, a column of this right factor fills so many lanes, each with a step of depth */
} fv_factor;

/* A matrix in each of the forms that its roles need. */
typedef struct {
    char *memory;
    unsigned roles;
    fv_factor left, left_t, right, right_t;
} fv_tile;

typedef struct {
    /* The columns are a multiple of the kernels' lanes. The tile may point into the source. */
    void (*load)(fv_tile *tile, fv_rows source);
    /* product = left * right, or += with `add`. An element's bits depend on its own row and column alone.
     * The columns are a multiple of the kernels' lanes; rows up to a multiple of 16 may be overwritten. */
    void (*multiply)(fv_block product, fv_factor left, fv_factor right, int depth, bool add);
    int32_t dtype; /* what `load` rounds to */
    int tile_keys; /* the keys that attention takes at a time */
} fv_gemm;

#define FV_MAX_TILE_KEYS 256

/* ---- Softmax, on blocks with a row for each key and a column for each head ---- */

typedef struct {
    float max[FV_MAX_HEADS], sum[FV_MAX_HEADS];
    float rescale[FV_MAX_HEADS]; /* what the latest block multiplied earlier terms by */
} fv_running_softmax;

typedef struct {
    float lse[FV_MAX_HEADS], key_share[FV_MAX_HEADS], delta[FV_MAX_HEADS];
    float ds_sum[FV_MAX_HEADS]; /* of ds as the GEMM will round it */
} fv_softmax_gradient;

/* ---- Selection ---- */

/* Candidates in ascending order of id. Each array has room for FV_CANDIDATE_BATCH more than it ever holds. */
typedef struct {
    uint32_t *ranks;
    int32_t *ids;
    float *scores;
    int count;
    int64_t cutoff; /* a later candidate needs a higher rank than this; -1 admits all */
} fv_candidates;

#define FV_CANDIDATE_BATCH 256

/* ---- Block scaling, on strips with a row for each value along k and a column for each row of a matrix ----
 */

enum { FV_STRIP = 128, FV_STRIP_VALUES = 64 };

typedef struct {
    uint32_t words[FV_STRIP_VALUES / 4][FV_STRIP]; /* a column's codes, packed */
    uint32_t scales[FV_STRIP_VALUES / 16][FV_STRIP];
} fv_coded_strip;

/* Where a product's results go: they are scaled, rounded to the type, and stored or added. */
typedef struct {
    char *data; /* NULL if the sums stay where they are */
    int64_t row_bytes;
    int32_t dtype;
    int columns;
    float scale;
    bool accumulate;
} fv_destination;

/* The product of two matrices of experts, packed straight from their codes. Those with scales are contiguous
 * along k. Those without are bfloat16, and contiguous either way. */
enum { FV_CODED_ROW_BYTES = 1536 };

/* `to` is aligned, and has fv_packed_bytes. */
typedef void fv_code_packer(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                            int depth);

typedef struct {
    fv_code_packer *pack_left, *pack_right;
    /* product = left[first_row:] * right', as fv_gemm's. With a destination, `product` is left undefined. */
    void (*multiply)(fv_block product, const void *left, int first_row, const void *right, int depth,
                     bool add, fv_destination to);
    int depth;      /* a piece has at most this, and starts at a multiple of it */
    int strip_rows; /* likewise for the rows of a product */
    int row_bytes;  /* of a packed left piece. A right one's are FV_CODED_ROW_BYTES, which no row exceeds */
} fv_coded_gemm;

static inline int64_t fv_packed_bytes(int rows, int row_bytes) {
    return (fv_round_up(rows, 32) + 32) * row_bytes;
}

/* fv_glu of a run of gates and their ups. */
typedef struct {
    float value[FV_GLU_RUN], d_gate[FV_GLU_RUN], d_up[FV_GLU_RUN];
} fv_glu_run;

/* Whether `expand` gives a row for each k, because the data are contiguous across the matrix's rows. */
static inline bool fv_expands_transposed(const fv_scaled_matrix *m) {
    return m->k_stride != 1 && m->row_stride == 1 && m->dtype != FV_FLOAT4_E2M1X2;
}

typedef struct {
    const char *name;
    int lanes;
    const fv_gemm *gemm;         /* takes any type */
    const fv_gemm *folding_gemm; /* the same, where every FV_RIGHT_T tile has at most lanes / 2 rows */
    const fv_gemm *split_gemm;   /* optional: for float32 inputs, slower to load but faster to multiply */
    const fv_gemm *bf16_gemm;    /* optional: faster, for inputs that bfloat16 holds exactly */
    /* Optional: faster than expanding. The second takes FP8 and bfloat16. */
    const fv_coded_gemm *fp4_gemm, *band_gemm;

    /* Converts `count` numbers, `stride` elements apart. Pads `to` with zeros to a multiple of the lanes. */
    void (*widen)(float *to, const void *from, int32_t dtype, int count, int64_t stride);
    /* to = factor * from, rounded to nearest. This and the next two take a multiple of the lanes. */
    void (*narrow)(void *to, int32_t dtype, const float *from, float factor, int64_t count);
    /* to += factor * from */
    void (*add_scaled)(float *to, const float *from, float factor, int count);
    float (*dot)(const float *a, const float *b, int count);
    /* `sums` has whole vectors, which may reach past the destination's columns. */
    void (*deliver)(fv_destination to, fv_block sums);
    /* Leaves of each number what rounding it to bfloat16 would drop. A product with that, added to the
     * rounded one, keeps the digits of a sum whose terms cancel. */
    void (*keep_remainders)(fv_block numbers);
    /* Adds row i of `from` to row ids[i] of `to`, in order. */
    void (*scatter_add)(float *to, int64_t stride, const int32_t *ids, fv_block from);

    /* Turns dot products into exp(scale * dot - max), and takes them into the running maximum and sum. */
    void (*softmax)(fv_block dots, float scale, fv_running_softmax *state);
    /* Turns q . kv into p and dout . kv into ds. */
    void (*softmax_gradient)(fv_block p, fv_block ds, float scale, int32_t rounding,
                             fv_softmax_gradient *state);
    /* Writes row n of p, and of scale * (ds - residual * p), to row places[n] of to_p and to_ds. */
    void (*record_gradient)(fv_block to_p, fv_block to_ds, const int32_t *places, fv_block p, fv_block ds,
                            const float *residual, float scale);

    /* Turns gates into p, each column's softmax of gates + bias, and sums p * values down the columns. */
    void (*pool)(float *entry, fv_block gates, fv_block bias, fv_block values);
    /* Turns p into d_gates and values into d_values, and adds d_gates to d_bias. */
    void (*pool_gradient)(fv_block p, fv_block values, fv_block d_bias, const float *entry,
                          const float *d_entry);

    /* scores[j] = scale * key_scales[j] * sum_h weights[h] * relu(dots[h,j]); key_scales may be NULL. */
    void (*weigh_heads)(float *scores, fv_block dots, const float *weights, const float *key_scales,
                        float scale);
    /* With a row for each key: turns dots into d_scores[j] * weights[h] where they are above 0, and 0
     * elsewhere. Adds sum_j d_scores[j] * relu(dots[j,h]) to d_weights[h]. */
    void (*relu_gradient)(fv_block dots, const float *d_scores, const float *weights, float *d_weights);
    /* Appends those of a batch of scores, with ids from `first_id`, that beat the cut-off. */
    void (*admit)(fv_candidates *candidates, const float *scores, int count, int32_t first_id);
    /* Drops all but the best `keep`, where 0 < keep < count, and raises the cut-off. */
    void (*keep_best)(fv_candidates *candidates, int keep);

    /* Takes scale * dots into one running maximum and sum. It may read on to the end of a vector. */
    void (*add_exponentials)(const float *dots, int count, float scale, float *max, float *sum);
    /* mass += factor * exp(scale * dots - shift), for a multiple of the lanes. */
    void (*add_mass)(float *mass, const float *dots, int count, float scale, float shift, float factor);
    /* dots[h,j] = dots[h,j] > 0 ? d_scores[j] * weights[h] : 0; weights may be NULL. */
    void (*gate_heads)(fv_block dots, const float *d_scores, const float *weights);

    /* `to` has whole vectors both ways. */
    void (*transpose)(fv_block to, fv_rows from);
    /* Transforms 16 rows of a strip, and with `round` rounds them to bfloat16. */
    void (*hadamard)(float (*values)[FV_STRIP], uint32_t signs, bool inverse, bool round);
    /* The fv_magnitude_bits of each column's largest among `count` rows, a multiple of 4. */
    void (*largest)(uint32_t *amax, float (*values)[FV_STRIP], int count);
    void (*encode)(fv_coded_strip *to, float (*values)[FV_STRIP], const float *encode_scales,
                   const fv_scaled_matrix *format);
    /* Quantises a row to E4M3, and returns its scale. */
    float (*encode_row)(uint8_t *to, const void *from, int32_t dtype, int64_t count, bool power_of_two);
    /* Fills `to` with code * scale from [row, k] on, where k is a multiple of 32. Writes whole runs of 32. */
    void (*expand)(fv_block to, const fv_scaled_matrix *m, int64_t row, int64_t k);
    void (*glu)(fv_glu_run *to, const fv_activation *f, const float *gates, const float *ups);
} fv_kernels;

/* The fastest kernels that run here, or those that FOVEAL_CPU_ISA names. NULL if those do not run here. */
const fv_kernels *fv_cpu_kernels(void);

/* The `refusal` of every operator that uses the kernels. */
const char *fv_cpu_refusal(const void *args, const fv_device *device);
