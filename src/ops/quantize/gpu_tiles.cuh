/* How a block finds and loads its tile. A thread takes a run from each of four of its rows.
 *
 * A tile of 128 rows by 64 values whose rows are the contiguous axis is also 64 rows by 128 values of the
 * swapped tensor. It then serves a second job too, in which a thread has two runs in each of two rows. */
#pragma once

#include "ops/quantize/gpu_codes.cuh"
#include "ops/quantize/gpu_lines.cuh"

enum { TURNS = FV_TILE_ROWS / ROWS_AT_ONCE };

template <bool SWAPPED>
constexpr int ROWS_OF = SWAPPED ? (int)FV_TILE_VALUES : (int)FV_TILE_ROWS;

struct tile_params {
    fv_tile_job jobs[2]; /* the second is the swapped one */
    bool twice;
    float factors[FV_HADAMARD_LENGTH]; /* the transform's signs, and its scale */
};

/* A job's side of a tile. */
struct tile_view {
    fv_scaled_matrix matrix; /* from the tile's first value, and from a multiple of 128 rows */
    float *shared;           /* the first row's amax, or else its scale; NULL if it has none */
    int first_row;           /* in `matrix` */
    int rows, coded_values, scale_rows, scale_values;
    uint32_t largest; /* of its values, as far as they are measured */
};

/* Finding a tile takes more instructions than encoding a run, so single warps do it for all. */
struct found_tile {
    fv_value_tile tile;
    char *corner;
    int values; /* that are loaded. If the tile has none, they are only the swapped job's */
    tile_view views[2];
    alignas(8) fv_encoding encodings[FV_TILE_ROWS + FV_TILE_VALUES]; /* of each view's rows */
};

enum { FOUND_BYTES = (sizeof(found_tile) + 127) / 128 * 128 };

FV_DEVICE found_tile &found() { return *(found_tile *)fv_shared_memory(); }

FV_DEVICE tile_view view_of(const fv_tensor *shared, const fv_value_tile &t) {
    const int64_t top = t.row & -FV_SCALE_TILE_ROWS;
    tile_view v = {t.matrix, NULL, (int)(t.row - top), t.rows, t.coded_values, t.scale_rows, t.scale_values};
    v.matrix.data = fv_codes_at(&t.matrix, top, t.k);
    v.matrix.scales = fv_scale_at(&t.matrix, top, t.k >> (t.matrix.block_length == RUN ? 4 : 5));
    if (fv_present(shared) && t.values && t.rows)
        v.shared = (float *)shared->data + fv_shared_offset(shared, &t, 0);
    return v;
}

FV_DEVICE const fv_tensor *shared_tensor(const fv_tile_job &job) {
    return fv_present(&job.amax) ? &job.amax : &job.encode_scale;
}

/* The swapped job's tokens past the last end, and the padding of its scales, go with the tiles past the last
 * expert. */
FV_DEVICE int swapped_rows(const tile_params &p, const fv_value_tile &t) {
    return p.twice && t.expert == p.jobs[0].experts ? (int)FV_TILE_VALUES : t.values;
}

FV_DEVICE void find_tile(const tile_params &p, uint32_t index) {
    const fv_tensor *x = &p.jobs[0].plain.x;
    if (threadIdx.x == 0) {
        const fv_value_tile t = found().tile = fv_find_tile(p.jobs, index);
        found().corner = corner_of(x, &t);
        found().values = (int)fv_clamp(x->shape[2] - t.first, 0, swapped_rows(p, t));
    }
    __syncthreads();
}

FV_DEVICE tile_view swapped_view(const tile_params &p, const fv_value_tile &t) {
    fv_value_tile s = {t.batch, 0, t.first, t.row, t.row, found().values, t.rows};
    fv_locate_codes(p.jobs + 1, &s, 0, p.jobs[1].length, swapped_rows(p, t), FV_TILE_ROWS);
    return view_of(shared_tensor(p.jobs[1]), s);
}

FV_DEVICE float scale_of_row(const fv_tensor *scales, const tile_view &v, int row) {
    return v.shared && row < v.rows ? __ldg(v.shared + (scales->shape[1] > 1 ? row * scales->stride[1] : 0))
                                    : 1.0f;
}

/* For a warp. TYPE is that of the codes, or 0 if none are made. */
template <int TYPE, bool SWAPPED>
FV_DEVICE void set_view(const tile_params &p, const tile_view &v) {
    const int lane = (int)(threadIdx.x % 32);
    if (lane == 0) found().views[SWAPPED] = v;
    if constexpr (TYPE != 0) {
        float scales[ROWS_OF<SWAPPED> / 32];
#pragma unroll
        for (int i = 0; i < ROWS_OF<SWAPPED> / 32; i++)
            scales[i] = scale_of_row(&p.jobs[SWAPPED].encode_scale, v, 32 * i + lane);
#pragma unroll
        for (int i = 0; i < ROWS_OF<SWAPPED> / 32; i++)
            found().encodings[SWAPPED * FV_TILE_ROWS + 32 * i + lane] = fv_encoding_of(TYPE, scales[i]);
    }
}

/* The views are worked out while the lines are on their way. */
template <int TYPE = 0>
FV_DEVICE tile_lines load_tile(const tile_params &p, int32_t dtype) {
    const fv_value_tile &t = found().tile;
    tile_lines l = lines_of(&p.jobs[0].plain.x, found().corner, t.rows, found().values, FOUND_BYTES);
    l.dtype = dtype;
    move_floats<true>(l);
    fv_copy_commit();
    if (threadIdx.x / 32 == 1) set_view<TYPE, false>(p, view_of(shared_tensor(p.jobs[0]), t));
    if (threadIdx.x / 32 == 2 && p.twice) set_view<TYPE, true>(p, swapped_view(p, t));
    fv_copy_wait<0>();
    __syncthreads();
    return l;
}

FV_DEVICE int after(const tile_lines &l) { return l.staged + staged_bytes(l.dtype); }

/* The thread's run in the quantised tensor, which `advance` takes from each of its rows to the next. */
template <int TYPE>
struct coded_run {
    static constexpr int WORDS = RUN / CODES_IN_WORD<TYPE>, BYTES = 4 * WORDS;
    struct alignas(BYTES) vector {
        uint32_t words[WORDS];
    };
    uint8_t *codes, *scale;
    int64_t codes_step, scale_step;
    int bytes;    /* that a row has from there on */
    bool aligned; /* as one vector */
};

FV_DEVICE uint8_t *own_scale(const fv_scaled_matrix &m, int row) {
    return fv_scale_at(&m, row, own_k() >> (m.block_length == RUN ? 4 : 5));
}

/* `m` is the view's matrix, with what the caller knows of it as constants. */
template <int TYPE>
FV_DEVICE coded_run<TYPE> first_run(fv_scaled_matrix m, int row, int coded_values) {
    m.dtype = TYPE;
    if (TYPE == FV_FLOAT4_E2M1X2) m.k_stride = 1;
    uint8_t *codes = fv_codes_at(&m, row, own_k());
    return {codes,
            own_scale(m, row),
            ROWS_AT_ONCE * m.row_stride,
            m.plain_scales ? ROWS_AT_ONCE * m.scale_columns : fv_blocked_offset(ROWS_AT_ONCE, 0, 0),
            (coded_values - own_k()) >> (fv_values_per_element(TYPE) - 1),
            m.k_stride == 1 && ((uintptr_t)codes | (uintptr_t)m.row_stride) % coded_run<TYPE>::BYTES == 0};
}

template <int TYPE>
FV_DEVICE void advance(coded_run<TYPE> &at) {
    at.codes += at.codes_step;
    at.scale += at.scale_step;
}
