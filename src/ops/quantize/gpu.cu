/* Quantisation on any GPU, by the tiles of gpu_tiles.cuh. */
#include "ops/quantize/gpu_tiles.cuh"
#include "ops/quantize/steps.h"

enum { BLOCKS_PER_PROCESSOR = 8 };

FV_DEVICE void transform(float (&run)[RUN], const tile_params &p) {
#pragma unroll
    for (int i = 0; i < RUN; i++) run[i] *= p.factors[i];
    fv_hadamard_sums(run);
}

/* Gives the values that are to be quantised, and the bits of their largest magnitude. */
template <bool SWAPPED>
FV_DEVICE uint32_t read_values(float (&run)[RUN], const tile_params &p, const staged_runs &s, int k) {
    if (SWAPPED || !p.jobs[0].plain.hadamard) return read_run<true>(run, s, k);
    read_run<false>(run, s);
    transform(run, p);
    uint32_t rounded[RUN / 2];
    narrow<FV_BFLOAT16>(rounded, run);
    widen<FV_BFLOAT16>(run, rounded);
    return largest_of<FV_BFLOAT16>(rounded);
}

template <bool SWAPPED>
FV_DEVICE void measure_runs(const tile_params &p, tile_view &v, const tile_lines &l) {
    const fv_tensor *amax = &p.jobs[SWAPPED].amax;
    const bool by_row = amax->shape[1] > 1;
    uint32_t largest = 0;
    if (!v.shared) return;
    staged_runs from = runs_in<true, SWAPPED>(l, float_bytes(l.dtype));
#pragma unroll 1
    for (int row = own_row(); row < ROWS_OF<SWAPPED>; row += ROWS_AT_ONCE, from.at += from.step) {
        float run[RUN];
        largest = max(by_row ? 0 : largest, read_values<SWAPPED>(run, p, from, 0));
        if (SWAPPED) largest = max(largest, read_values<SWAPPED>(run, p, from, FV_TILE_VALUES));
        if (!by_row) continue;
        largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
        largest = max(largest, __shfl_xor_sync(~0u, largest, 2));
        if (own_k() == 0 && largest) atomicMax((uint32_t *)v.shared + row * amax->stride[1], largest);
    }
    if (by_row) return;
    largest = __reduce_max_sync(~0u, largest);
    if (threadIdx.x % 32 == 0) atomicMax(&v.largest, largest);
}

/* The tiles go backwards, so that a pass that follows finds its first ones in L2. Every block may aim at one
 * address, so each sends one maximum. */
FV_KERNEL(THREADS, BLOCKS_PER_PROCESSOR) measure_tile(FV_PARAMS(tile_params) p) {
    find_tile(p, gridDim.x - 1 - blockIdx.x);
    if (!found().values) return;
    const tile_lines l = load_tile(p, p.jobs[0].plain.x.dtype);
    tile_view *views = found().views;
    measure_runs<false>(p, views[0], l);
    if (p.twice) measure_runs<true>(p, views[1], l);
    __syncthreads();
    if (threadIdx.x <= p.twice && views[threadIdx.x].largest)
        atomicMax((uint32_t *)views[threadIdx.x].shared, views[threadIdx.x].largest);
}

FV_KERNEL(THREADS, BLOCKS_PER_PROCESSOR) transform_tile(FV_PARAMS(tile_params) p) {
    const fv_tensor *result = &p.jobs[0].transformed;
    const fv_value_tile &t = found().tile;
    find_tile(p, blockIdx.x);
    const tile_lines from = load_tile(p, p.jobs[0].plain.x.dtype);
    const tile_lines to = lines_of(result, corner_of(result, &t), t.rows, t.values, after(from));
    staged_runs in = runs_in<true>(from, float_bytes(from.dtype)),
                out = runs_in<false>(to, float_bytes(to.dtype));
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++, in.at += in.step, out.at += out.step) {
        float run[RUN];
        read_run<false>(run, in);
        transform(run, p);
        write_run(run, out);
    }
    __syncthreads();
    move_floats<false>(to);
}

/* FP8 that keeps the major of its input passes through shared memory. */
FV_DEVICE tile_lines columns_of(const tile_view &v, const tile_lines &l) {
    const fv_scaled_matrix &m = v.matrix;
    return {(char *)m.data, m.k_stride, m.row_stride, v.coded_values, v.rows, m.dtype, false, after(l)};
}

/* NVFP4 of bfloat16, with blocked scales, is USUAL. It waits for its instructions and not for memory, so it
 * is spared every choice. */
template <int TYPE, bool USUAL, bool SWAPPED>
FV_DEVICE void encode_runs(const tile_params &p, const tile_lines &l) {
    constexpr bool FP4 = TYPE == FV_FLOAT4_E2M1X2;
    constexpr int BYTES = coded_run<TYPE>::BYTES;
    const fv_quantized &coded = p.jobs[SWAPPED].coded;
    const tile_view v = found().views[SWAPPED];
    fv_scaled_matrix m = v.matrix;
    m.block_length = USUAL ? (int)RUN : FP4 ? coded.block_length : 2 * RUN;
    m.plain_scales = !USUAL && coded.plain_scales;
    const bool nvfp4 = USUAL || (FP4 && coded.scales.dtype == FV_FLOAT8_E4M3);
    const bool long_blocks = m.block_length > RUN;
    const bool across = !SWAPPED && !FP4 && coded.data.stride[2] != 1;
    const int next_scale = long_blocks ? 2 : m.plain_scales ? 4 : (int)FV_SCALE_TILE_BYTES;
    coded_run<TYPE> at = first_run<TYPE>(m, (SWAPPED ? v.first_row : 0) + own_row(), v.coded_values);
    staged_runs from = runs_in<true, SWAPPED>(l, float_bytes(l.dtype)),
                columns = runs_in<false>(columns_of(v, l), 1);
#pragma unroll 1
    for (int turn = 0, row = own_row(); turn < ROWS_OF<SWAPPED> / ROWS_AT_ONCE;
         turn++, row += ROWS_AT_ONCE, advance(at), from.at += from.step, columns.at += columns.step) {
        const fv_encoding encoding = found().encodings[SWAPPED * FV_TILE_ROWS + row];
        if (SWAPPED && turn) at.scale = own_scale(m, v.first_row + row); /* its rows may start anywhere */
#pragma unroll
        for (int half = 0; half <= SWAPPED; half++) {
            const int k = half * FV_TILE_VALUES, skipped = half * RUNS_IN_ROW * BYTES;
            float run[RUN];
            uint32_t largest = read_values<SWAPPED>(run, p, from, k);
            if (long_blocks) largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
            const fv_block_scale s = nvfp4 ? scale_nvfp4_block(encoding, fv_float_of(largest))
                                           : fv_scale_block(FV_FLOAT8_E8M0, encoding, fv_float_of(largest));
            if (row < v.scale_rows && k + own_k() < v.scale_values && !(long_blocks && own_k() & RUN))
                __stcg(at.scale + (half ? next_scale : 0), (uint8_t)s.code);

            typename coded_run<TYPE>::vector codes;
            encode_words<TYPE>(codes.words, run, fv_float_of(largest), s.multiplier);
            if constexpr (!FP4)
                if (across) move_run<false, uint8_t>(codes.words, columns);
            if (across || row >= v.rows) continue;
            if (at.aligned && at.bytes >= skipped + BYTES) {
                const uint32_t *w = codes.words;
                if constexpr (FP4)
                    __stcg((uint2 *)(at.codes + skipped), make_uint2(w[0], w[1]));
                else
                    __stcg((uint4 *)(at.codes + skipped), make_uint4(w[0], w[1], w[2], w[3]));
                continue;
            }
#pragma unroll
            for (int i = 0; i < BYTES; i++)
                if (skipped + i < at.bytes)
                    at.codes[skipped + i] = (uint8_t)(codes.words[i / 4] >> i % 4 * 8);
        }
    }
    if (!across) return;
    __syncthreads();
    move_lines<false, uint8_t, false>(columns_of(v, l));
}

template <int TYPE, bool USUAL = false>
FV_KERNEL(THREADS, BLOCKS_PER_PROCESSOR)
encode_tile(FV_PARAMS(tile_params) p) {
    find_tile(p, blockIdx.x);
    const tile_lines l = load_tile<TYPE>(p, USUAL ? (int32_t)FV_BFLOAT16 : p.jobs[0].plain.x.dtype);
    if (p.twice) encode_runs<TYPE, USUAL, true>(p, l);
    if (found().values > found().tile.values) clear_lines(l);
    encode_runs<TYPE, USUAL, false>(p, l);
}

template <int TYPE>
FV_KERNEL(THREADS, BLOCKS_PER_PROCESSOR)
decode_tile(FV_PARAMS(tile_params) p) {
    const fv_tile_job &job = p.jobs[0];
    find_tile(p, blockIdx.x);
    const fv_value_tile t = found().tile;
    if (!t.values) return;
    const tile_view v = view_of(&job.coded.global_scale, t);
    static_assert((int)TURNS == RUNS_IN_ROW, "each thread of a row fetches the scale for one turn");
    const float fetched =
        scale_of_row(&job.coded.global_scale, v, own_row() + (int)(threadIdx.x % TURNS) * ROWS_AT_ONCE);
    typename coded_run<TYPE>::vector codes[TURNS] = {};
    uint32_t scales[TURNS] = {};
    coded_run<TYPE> at = first_run<TYPE>(v.matrix, own_row(), v.coded_values);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++, advance(at)) {
        if (own_row() + turn * ROWS_AT_ONCE >= t.rows || at.bytes <= 0) continue;
        scales[turn] = *at.scale;
        if (at.aligned && at.bytes >= coded_run<TYPE>::BYTES) {
            codes[turn] = *(const typename coded_run<TYPE>::vector *)at.codes;
            continue;
        }
#pragma unroll
        for (int i = 0; i < coded_run<TYPE>::BYTES; i++)
            if (i < at.bytes)
                codes[turn].words[i / 4] |= (uint32_t)at.codes[i * t.matrix.k_stride] << i % 4 * 8;
    }
    const tile_lines l = lines_of(&job.plain.x, found().corner, t.rows, t.values, FOUND_BYTES);
    staged_runs to = runs_in<false>(l, float_bytes(l.dtype));
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        const float scale = t.matrix.scale_dtype == FV_FLOAT8_E4M3 ? fv_decode(FV_FLOAT8_E4M3, scales[turn])
                                                                   : fv_decode(FV_FLOAT8_E8M0, scales[turn]);
        const float global_scale = __shfl_sync(~0u, fetched, turn, TURNS);
        float run[RUN];
#pragma unroll
        for (int i = 0; i < coded_run<TYPE>::WORDS; i++)
            decode_word<TYPE>(run + i * CODES_IN_WORD<TYPE>, codes[turn].words[i]);
#pragma unroll
        for (int i = 0; i < RUN; i++) run[i] = __fmul_rn(run[i] * scale, global_scale);
        if (job.plain.hadamard) {
            fv_hadamard(run);
            fv_flip_signs(run, (uint32_t)job.plain.hadamard_signs);
        }
        write_run(run, to);
        to.at += to.step;
    }
    __syncthreads();
    move_floats<false>(l);
}

struct ends_params {
    fv_tile_job job;
    int32_t *padded_ends;
};

/* The loads go side by side, and one thread then walks them in shared memory. */
FV_KERNEL(THREADS, 1) walk_offsets(FV_PARAMS(ends_params) p) {
    const fv_tile_job *job = &p.job;
    int32_t *offsets = (int32_t *)fv_shared_memory();
    for (int e = (int)threadIdx.x; e < job->experts; e += THREADS)
        offsets[e] = fv_load_bound(&job->plain.ends, e, 0, FV_MAX_EXTENT);
    __syncthreads();
    if (threadIdx.x != 0) return;
    fv_expert_end end = {0, 0};
    for (int e = 0; e < job->experts; e++) {
        job->ends[e] = end = fv_next_end(job, end, offsets[e]);
        if (p.padded_ends) p.padded_ends[e] = (int32_t)end.padded;
    }
}

FV_KERNEL(THREADS, 1) invert_scales(FV_PARAMS(fv_global_job) job) {
    const int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i < job.counts[0] + job.counts[1]) fv_set_global_scale(&job, i);
}

static fv_status zero(void *data, size_t bytes, const fv_call *call) {
    return fv_gpu_zero(data, bytes, call);
}

static fv_status find_ends(const fv_tile_job *job, int32_t *padded_ends, const fv_call *call) {
    const ends_params p = {*job, padded_ends};
    return fv_launch(walk_offsets, 1, THREADS, (size_t)job->experts * sizeof(int32_t), call, p);
}

static fv_status set_global_scales(const fv_global_job *job, const fv_call *call) {
    return fv_launch(invert_scales, fv_ceil_div(job->counts[0] + job->counts[1], THREADS), THREADS, 0, call,
                     *job);
}

/* Enough to reach the swapped tensor's last row of scales, however the experts are padded. */
static int64_t k_tiles_for_both(const fv_tile_job *job) {
    const int64_t reach = fv_padded_scale_rows(job->plain.x.shape[2]) + job->experts * (job->unit - 1);
    return fv_max(job->k_tiles, fv_ceil_div(reach, FV_TILE_VALUES));
}

static bool share_tiles(const fv_tile_job *job, const fv_tile_job *swapped) {
    return !fv_k_major(&job->plain.x) && swapped->coded.data.stride[2] == 1 &&
           swapped->k_tiles <= 2 * job->row_tiles &&
           job->plain.x.shape[0] * job->row_tiles * k_tiles_for_both(job) <= INT32_MAX;
}

static bool is_usual(const fv_tile_job *job) {
    return job->plain.x.dtype == FV_BFLOAT16 && job->coded.scales.dtype == FV_FLOAT8_E4M3 &&
           !job->coded.plain_scales;
}

typedef void (*tile_kernel)(tile_params);

static fv_status run_tiles(tile_kernel kernel, int more_bytes, const fv_tile_job *job,
                           const fv_tile_job *swapped, const fv_call *call) {
    tile_params p = {{*job, swapped ? *swapped : fv_tile_job{}}, swapped != NULL};
    if (swapped) p.jobs[0].k_tiles = k_tiles_for_both(job);
    for (float &factor : p.factors) factor = FV_HADAMARD_SCALE;
    fv_flip_signs(p.factors, (uint32_t)job->plain.hadamard_signs);
    const int shared_bytes = FOUND_BYTES + staged_bytes(job->plain.x.dtype) + more_bytes;
    return fv_launch(kernel, fv_tile_count(p.jobs), THREADS, (size_t)shared_bytes, call, p);
}

static tile_kernel for_codes(const fv_tensor *data, tile_kernel e2m1, tile_kernel e4m3, tile_kernel e5m2) {
    return data->dtype == FV_FLOAT4_E2M1X2 ? e2m1 : data->dtype == FV_FLOAT8_E4M3 ? e4m3 : e5m2;
}

static fv_status encode_tiles(const fv_tile_job *job, const fv_tile_job *swapped, const fv_call *call) {
    if (swapped && !share_tiles(job, swapped)) {
        FV_TRY(encode_tiles(job, NULL, call));
        return encode_tiles(swapped, NULL, call);
    }
    if (fv_present(&job->transformed))
        return run_tiles(transform_tile, staged_bytes(job->transformed.dtype), job, NULL, call);
    if (fv_present(&job->amax)) return run_tiles(measure_tile, 0, job, swapped, call);
    const fv_tensor *data = &job->coded.data;
    if (is_usual(job) && (!swapped || is_usual(swapped)))
        return run_tiles(encode_tile<FV_FLOAT4_E2M1X2, true>, 0, job, swapped, call);
    const tile_kernel kernel = for_codes(data, encode_tile<FV_FLOAT4_E2M1X2>, encode_tile<FV_FLOAT8_E4M3>,
                                         encode_tile<FV_FLOAT8_E5M2>);
    return run_tiles(kernel, data->stride[2] == 1 ? 0 : line_start(false, 1, FV_TILE_VALUES), job, swapped,
                     call);
}

static fv_status decode_tiles(const fv_tile_job *job, const fv_call *call) {
    const tile_kernel kernel = for_codes(&job->coded.data, decode_tile<FV_FLOAT4_E2M1X2>,
                                         decode_tile<FV_FLOAT8_E4M3>, decode_tile<FV_FLOAT8_E5M2>);
    return run_tiles(kernel, 0, job, NULL, call);
}

FV_QUANTIZE_IMPLS(gpu, FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL);
