#include "ops/grouped_gemm/cpu_product.h"

enum { DEPTH = 256, EXPANDED_ROWS = 512 };

/* A block's columns are packed once for all of its rows, so it has many. */
enum { LEAST_BLOCK_ROWS = 64, USUAL_BLOCK_ROWS = 512, MOST_BLOCK_ROWS = 2048 };

/* A product is either expanded or packed, so the two share their memory. */
typedef struct {
    fv_block sums;
    fv_block a, a_across, b, b_across; /* expanded pieces, with a row for each of theirs or for each k */
    fv_tile left, right;
    char *packed_left, *packed_right[FV_PANELS];
    int64_t left_room; /* for one piece at least */
} scratch;

static scratch take_scratch(fv_arena *arena, int block_rows) {
    const int rows = (int)fv_min(block_rows, EXPANDED_ROWS);
    scratch s;
    s.sums = fv_take_block(arena, block_rows, FV_BLOCK_COLUMNS);
    fv_arena packed = *arena;
    s.a = fv_take_block(arena, rows, DEPTH);
    s.a_across = fv_take_block(arena, DEPTH, rows);
    s.b = fv_take_block(arena, FV_PANEL, DEPTH);
    s.b_across = fv_take_block(arena, DEPTH, FV_PANEL);
    s.left = fv_take_tile(arena, rows, DEPTH, FV_LEFT);
    s.right = fv_take_tile(arena, FV_PANEL, DEPTH, FV_RIGHT_T);
    for (int i = 0; i < FV_PANELS; i++)
        s.packed_right[i] = fv_arena_take(&packed, fv_packed_bytes(FV_PANEL, FV_CODED_ROW_BYTES));
    s.left_room =
        fv_max(fv_packed_bytes(block_rows, FV_CODED_ROW_BYTES), (int64_t)(arena->used - packed.used));
    s.packed_left = fv_arena_take(&packed, s.left_room);
    *arena = packed;
    return s;
}

/* Experts are uneven, so blocks above the usual size need more tasks to keep several workers busy. */
static int block_rows_for(int64_t rows, int64_t columns, int64_t workers) {
    const int64_t column_blocks = fv_max(fv_ceil_div(columns, FV_BLOCK_COLUMNS), 1);
    int block_rows = MOST_BLOCK_ROWS;
    for (; block_rows > LEAST_BLOCK_ROWS; block_rows /= 2) {
        const int64_t tasks = workers * (block_rows > USUAL_BLOCK_ROWS && workers > 1 ? 16 : 4);
        if (rows / block_rows >= fv_ceil_div(tasks, column_blocks)) break;
    }
    return block_rows;
}

fv_product_job fv_plan_products(const fv_grouped_inputs *in, int64_t rows, int64_t columns,
                                double multiplications, const fv_device *device, fv_arena *arena) {
    fv_product_job job = {
        .in = in, .kernels = fv_cpu_kernels(), .workers = fv_worker_count(device, multiplications / 16)};
    job.block_rows = block_rows_for(rows, columns, job.workers);
    job.ends = fv_arena_take(arena, in->ends.shape[0] * (int64_t)sizeof *job.ends);
    job.packed_rows = fv_arena_take(arena, job.workers * (int64_t)sizeof *job.packed_rows);
    fv_arena one = {NULL, 0};
    take_scratch(&one, job.block_rows);
    job.scratch = fv_take_pieces(arena, job.workers, one.used);
    return job;
}

void fv_start_products(const fv_product_job *job, int64_t tokens, int step) {
    for (int i = 0; i < job->workers; i++) job->packed_rows[i] = -1;
    for (int64_t e = 0; e < job->in->ends.shape[0]; e++)
        job->ends[e] = fv_max(fv_begin_of(job, e), fv_stated_end(&job->in->ends, e, tokens, step));
}

float fv_factor_at(const fv_product_job *job, const fv_tensor *vector, int64_t i) {
    float widened[FV_MAX_LANES] = {1.0f};
    if (fv_present(vector))
        job->kernels->widen(widened, fv_element(vector, i * vector->stride[0]), vector->dtype, 1, 1);
    return widened[0];
}

static fv_scaled_matrix scaled_matrix(const fv_operand *x, const fv_matrix *m, int64_t depth) {
    return (fv_scaled_matrix){(uint8_t *)m->data,
                              (uint8_t *)m->scales,
                              x->data.dtype,
                              x->scales.dtype,
                              x->block_length,
                              m->row_stride,
                              m->depth_stride,
                              m->scales ? fv_ceil_div(depth, x->block_length) : 0,
                              false};
}

/* A piece of an operand, in the order that its memory has, with whole vectors in each line. `room` takes it
 * unless it can be read in place. */
static fv_rows piece_of(const fv_kernels *kernels, const fv_operand *x, const fv_matrix *m, int64_t depth,
                        fv_span rows, fv_span ks, fv_block room) {
    const bool across = m->depth_stride != 1;
    const int32_t dtype = x->data.dtype;
    room = across ? fv_corner(room, ks.count, rows.count) : fv_corner(room, rows.count, ks.count);
    if (m->scales) {
        const fv_scaled_matrix scaled = scaled_matrix(x, m, depth);
        kernels->expand(room, &scaled, rows.first, ks.first);
    } else {
        const fv_rows lines = {m->data + (rows.first * m->row_stride + ks.first * m->depth_stride) *
                                             fv_dtype_bytes(dtype),
                               dtype,
                               room.rows,
                               room.columns,
                               across ? m->depth_stride : m->row_stride,
                               NULL};
        /* The GEMM would read float32 rows where they lie, which may be a power of two apart. */
        if (dtype == FV_BFLOAT16 && room.columns % kernels->lanes == 0) {
            for (int i = 0; i < lines.rows; i++)
                fv_prefetch(fv_row(&lines, i), (int64_t)lines.columns * fv_dtype_bytes(dtype));
            return lines;
        }
        for (int i = 0; i < room.rows; i++)
            kernels->widen(fv_block_row(room, i), fv_row(&lines, i), dtype, room.columns, 1);
    }
    room.columns = (int)fv_round_up(room.columns, kernels->lanes);
    return fv_block_rows(room);
}

static fv_block panel_sums(const fv_kernels *kernels, const scratch *s, const fv_block_product *p,
                           int panel) {
    return fv_part(s->sums, 0, panel * FV_PANEL, p->rows.count,
                   (int)fv_round_up(p->panels[panel].count, kernels->lanes));
}

static fv_factor left_factor(const fv_product_job *job, const fv_gemm *gemm, scratch *s,
                             const fv_block_product *p, fv_span ks) {
    const bool across = p->a.depth_stride != 1;
    fv_rows piece =
        piece_of(job->kernels, &job->in->a, &p->a, p->depth, p->rows, ks, across ? s->a_across : s->a);
    s->left.roles = across ? FV_LEFT_T : FV_LEFT;
    /* The float32 GEMM would take a cache line for each step of depth. */
    if (across && gemm == job->kernels->gemm) {
        const fv_block rows = fv_corner(s->a, piece.columns, piece.rows);
        job->kernels->transpose(rows, piece);
        piece = fv_block_rows(rows);
        s->left.roles = FV_LEFT;
    }
    gemm->load(&s->left, piece);
    return s->left.roles == FV_LEFT ? s->left.left : s->left.left_t;
}

static void multiply_expanded(const fv_product_job *job, scratch *s, const fv_block_product *p) {
    const fv_kernels *kernels = job->kernels;
    const fv_gemm *gemm =
        job->in->a.data.dtype != FV_FLOAT32 && kernels->bf16_gemm ? kernels->bf16_gemm : kernels->gemm;
    const bool across = p->b.depth_stride != 1;
    fv_tile *right = &s->right;
    right->roles = across ? FV_RIGHT : FV_RIGHT_T;
    for (int64_t k = 0; k < p->depth; k += DEPTH) {
        const fv_span ks = fv_span_of(k, DEPTH, p->depth);
        const fv_factor left = left_factor(job, gemm, s, p, ks);
        for (int i = 0; i < FV_PANELS && p->panels[i].count; i++) {
            gemm->load(right, piece_of(kernels, &job->in->b, &p->b, p->depth, p->panels[i], ks,
                                       across ? s->b_across : s->b));
            gemm->multiply(panel_sums(kernels, s, p, i), left, across ? right->right : right->right_t,
                           ks.count, k > 0);
        }
    }
}

/* NULL if the operands must be expanded. */
static const fv_coded_gemm *coded_gemm_for(const fv_product_job *job, const fv_block_product *p) {
    const int32_t dtype = job->in->a.data.dtype;
    if (dtype == FV_FLOAT32 || (p->a.scales && (p->a.depth_stride != 1 || p->b.depth_stride != 1)))
        return NULL;
    return dtype == FV_FLOAT4_E2M1X2 ? job->kernels->fp4_gemm : job->kernels->band_gemm;
}

/* If all pieces of the rows have room, they stay packed for the worker's next block. */
static void multiply_codes(const fv_product_job *job, int worker, const scratch *s, const fv_block_product *p,
                           fv_destination to) {
    const fv_coded_gemm *gemm = coded_gemm_for(job, p);
    const fv_scaled_matrix a = scaled_matrix(&job->in->a, &p->a, p->depth),
                           b = scaled_matrix(&job->in->b, &p->b, p->depth);
    const int64_t piece_bytes = fv_packed_bytes(p->rows.count, gemm->row_bytes);
    const bool keeps = fv_ceil_div(p->depth, gemm->depth) * piece_bytes <= s->left_room;
    const bool packed = job->packed_rows[worker] == p->rows_id;
    job->packed_rows[worker] = keeps ? p->rows_id : -1;
    char *left = s->packed_left;
    for (int64_t k = 0; k < p->depth; k += gemm->depth, left += keeps * piece_bytes) {
        const int depth = fv_span_of(k, gemm->depth, p->depth).count;
        const fv_destination after = k + depth == p->depth ? to : (fv_destination){0};
        if (!packed) gemm->pack_left(left, &a, p->rows.first, p->rows.count, k, depth);
        for (int i = 0; i < FV_PANELS && p->panels[i].count; i++)
            gemm->pack_right(s->packed_right[i], &b, p->panels[i].first, p->panels[i].count, k, depth);
        for (int row = 0; row < p->rows.count; row += gemm->strip_rows) {
            const int rows = fv_span_of(row, gemm->strip_rows, p->rows.count).count;
            for (int i = 0; i < FV_PANELS && p->panels[i].count; i++) {
                const fv_block sums = panel_sums(job->kernels, s, p, i);
                gemm->multiply(fv_part(sums, row, 0, rows, sums.columns), left, row, s->packed_right[i],
                               depth, k > 0, fv_destination_at(after, row, i * FV_PANEL));
            }
        }
    }
}

fv_block fv_multiply_block(const fv_product_job *job, int worker, const fv_block_product *p,
                           fv_destination to) {
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job->block_rows);
    const fv_block sums = fv_corner(s.sums, p->rows.count, FV_BLOCK_COLUMNS);
    if (p->depth && coded_gemm_for(job, p)) {
        multiply_codes(job, worker, &s, p, to);
        return sums;
    }
    job->packed_rows[worker] = -1;
    for (int row = 0; row < sums.rows; row += EXPANDED_ROWS) {
        fv_block_product part = *p;
        part.rows = fv_span_of(p->rows.first + row, EXPANDED_ROWS, p->rows.first + sums.rows);
        s.sums = fv_part(sums, to.data ? 0 : row, 0, part.rows.count, sums.columns);
        if (p->depth)
            multiply_expanded(job, &s, &part);
        else
            memset(s.sums.data, 0, (size_t)(s.sums.rows * sums.pitch) * sizeof(float));
        if (to.data) job->kernels->deliver(fv_destination_at(to, row, 0), s.sums);
    }
    return sums;
}
