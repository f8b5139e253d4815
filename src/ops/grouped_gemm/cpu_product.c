#include "ops/grouped_gemm/cpu_product.h"

enum { DEPTH = 256, LEAST_BLOCK_ROWS = 64 };

typedef struct {
    fv_block sums;
    fv_block a, a_across, b, b_across; /* expanded pieces, with a row for each of theirs or for each k */
    fv_tile left, right[FV_PANELS];
} scratch;

static scratch take_scratch(fv_arena *arena, int rows) {
    scratch s;
    s.sums = fv_take_block(arena, rows, FV_BLOCK_COLUMNS);
    s.a = fv_take_block(arena, rows, DEPTH);
    s.a_across = fv_take_block(arena, DEPTH, rows);
    s.b = fv_take_block(arena, FV_PANEL, DEPTH);
    s.b_across = fv_take_block(arena, DEPTH, FV_PANEL);
    s.left = fv_take_tile(arena, rows, DEPTH, FV_LEFT);
    for (int i = 0; i < FV_PANELS; i++) s.right[i] = fv_take_tile(arena, FV_PANEL, DEPTH, FV_RIGHT_T);
    return s;
}

fv_product_job fv_plan_products(const fv_grouped_inputs *in, int64_t rows, int64_t columns,
                                double multiplications, const fv_device *device, fv_arena *arena) {
    fv_product_job job = {
        in,   fv_cpu_kernels(), fv_worker_count(device, multiplications / 16), FV_MOST_BLOCK_ROWS,
        NULL, {NULL, 0}};
    while (job.block_rows > LEAST_BLOCK_ROWS &&
           rows / job.block_rows <
               fv_ceil_div(4 * (int64_t)job.workers, fv_max(fv_ceil_div(columns, FV_BLOCK_COLUMNS), 1)))
        job.block_rows /= 2;
    job.ends = fv_arena_take(arena, in->ends.shape[0] * (int64_t)sizeof *job.ends);
    fv_arena one = {NULL, 0};
    take_scratch(&one, job.block_rows);
    job.scratch = fv_take_pieces(arena, job.workers, one.used);
    return job;
}

void fv_read_ends(const fv_product_job *job, int64_t tokens, int step) {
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
                              fv_ceil_div(depth, x->block_length),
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
    fv_tile *right = s->right;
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
    if (!p->a.scales || p->a.depth_stride != 1 || p->b.depth_stride != 1) return NULL;
    return job->in->a.data.dtype == FV_FLOAT4_E2M1X2 ? job->kernels->fp4_gemm : job->kernels->fp8_gemm;
}

static fv_destination destination_at(const fv_sums_taker *taker, int row, int64_t column) {
    if (!taker) return (fv_destination){0};
    fv_destination to = taker->memory;
    to.data += row * to.row_bytes + column * to.column_bytes;
    return to;
}

static void multiply_codes(const fv_product_job *job, const scratch *s, const fv_block_product *p,
                           const fv_sums_taker *taker) {
    _Static_assert(FV_CODED_ROW_BYTES <= 8 * DEPTH, "a packed piece fits the memory of a tile");
    const fv_coded_gemm *gemm = coded_gemm_for(job, p);
    const fv_scaled_matrix a = scaled_matrix(&job->in->a, &p->a, p->depth),
                           b = scaled_matrix(&job->in->b, &p->b, p->depth);
    for (int64_t k = 0; k < p->depth; k += gemm->depth) {
        const int depth = fv_span_of(k, gemm->depth, p->depth).count;
        const fv_sums_taker *waiting = k + depth == p->depth ? taker : NULL;
        if (!p->same_rows || depth < p->depth)
            gemm->pack_left(s->left.memory, &a, p->rows.first, p->rows.count, k, depth);
        for (int i = 0; i < FV_PANELS && p->panels[i].count; i++)
            gemm->pack_right(s->right[i].memory, &b, p->panels[i].first, p->panels[i].count, k, depth);
        for (int row = 0; row < p->rows.count; row += gemm->strip_rows) {
            const int rows = fv_span_of(row, gemm->strip_rows, p->rows.count).count;
            for (int i = 0; i < FV_PANELS && p->panels[i].count; i++) {
                const fv_block sums = panel_sums(job->kernels, s, p, i);
                gemm->multiply(fv_part(sums, row, 0, rows, sums.columns), s->left.memory, row,
                               s->right[i].memory, depth, k > 0,
                               destination_at(waiting, row, (int64_t)i * FV_PANEL));
            }
            if (waiting)
                waiting->take(waiting->context, fv_part(s->sums, row, 0, rows, FV_BLOCK_COLUMNS), row);
        }
    }
}

fv_block fv_multiply_block(const fv_product_job *job, int worker, const fv_block_product *p,
                           const fv_sums_taker *taker) {
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job->block_rows);
    const fv_block sums = fv_corner(s.sums, p->rows.count, FV_BLOCK_COLUMNS);
    if (p->depth && coded_gemm_for(job, p)) {
        multiply_codes(job, &s, p, taker);
        return sums;
    }
    if (p->depth)
        multiply_expanded(job, &s, p);
    else
        memset(sums.data, 0, (size_t)(sums.rows * sums.pitch) * sizeof(float));
    if (taker) taker->take(taker->context, sums, 0);
    return sums;
}
