/* Moves a tile between global and shared memory in its own type and major, so that global memory sees whole
 * lines whichever way the threads then read it. */
#pragma once

#include "gpu/ptx/copy.cuh"
#include "gpu/ptx/matrix.cuh"
#include "gpu/tile/number.cuh"
#include "ops/quantize/job.h"

/* A run is so many values along k. Neighbouring threads take the runs of one row. */
enum { THREADS = 128, RUN = 16, RUNS_IN_ROW = FV_TILE_VALUES / RUN, ROWS_AT_ONCE = THREADS / RUNS_IN_ROW };
enum { PIECE = 16 /* bytes */ };

/* A tile as lines along its contiguous axis. */
struct tile_lines {
    char *corner;
    int64_t pitch, step; /* elements to the next line, and along one */
    int count, length;   /* those that the tensor has */
    int32_t dtype;
    bool k_major;
    int staged; /* its offset in shared memory */
};

/* Where a line starts in shared memory. The gaps keep a warp's runs in different banks. */
FV_RULE int line_start(bool k_major, int bytes, int line) {
    return k_major ? line * (FV_TILE_VALUES * bytes + PIECE)
                   : line * (FV_TILE_ROWS * bytes + PIECE) + (line >> 4) * 32;
}

FV_RULE int float_bytes(int32_t dtype) { return dtype == FV_FLOAT32 ? 4 : 2; }

FV_RULE int staged_bytes(int32_t dtype) { return line_start(true, float_bytes(dtype), FV_TILE_ROWS); }

FV_DEVICE char *staged_line(const tile_lines &l, bool k_major, int bytes, int line) {
    return fv_shared_memory() + l.staged + line_start(k_major, bytes, line);
}

FV_DEVICE char *corner_of(const fv_tensor *x, const fv_value_tile *t) {
    const int64_t first = t->batch * x->stride[0] + t->row * x->stride[1] + t->first * x->stride[2];
    return (char *)x->data + first * float_bytes(x->dtype);
}

FV_DEVICE tile_lines lines_of(const fv_tensor *x, char *corner, int rows, int values, int staged) {
    if (fv_k_major(x)) return {corner, x->stride[1], x->stride[2], rows, values, x->dtype, true, staged};
    return {corner, x->stride[2], x->stride[1], values, rows, x->dtype, false, staged};
}

/* A load fills what lies outside the tensor with zeros. */
template <bool LOAD, typename Element, bool K_MAJOR>
FV_DEVICE void move_lines(const tile_lines &l) {
    constexpr int BYTES = sizeof(Element), LENGTH = K_MAJOR ? (int)FV_TILE_VALUES : (int)FV_TILE_ROWS;
    constexpr int LINES = FV_TILE_VALUES * FV_TILE_ROWS / LENGTH, PIECES = LENGTH * BYTES / PIECE;
    const uint32_t thread = threadIdx.x;
    if (l.step == 1 && ((uintptr_t)l.corner | (uintptr_t)((l.pitch | l.length) * BYTES)) % PIECE == 0) {
        const int first = (int)(thread / PIECES), along = (int)(thread % PIECES * PIECE);
        const int count = along < l.length * BYTES ? l.count : 0;
        char *global = l.corner + first * l.pitch * BYTES + along;
#pragma unroll
        for (int i = 0; i < LINES; i += THREADS / PIECES, global += THREADS / PIECES * l.pitch * BYTES) {
            char *shared = staged_line(l, K_MAJOR, BYTES, first) + line_start(K_MAJOR, BYTES, i) + along;
            if constexpr (LOAD)
                fv_copy_async(fv_shared_address(shared), global, first + i < count);
            else if (first + i < count)
                *(uint4 *)global = *(const uint4 *)shared;
        }
        return;
    }
#pragma unroll 4
    for (int line = (int)(thread / LENGTH), along = (int)(thread % LENGTH); line < LINES;
         line += THREADS / LENGTH) {
        Element *global = (Element *)l.corner + line * l.pitch + along * l.step;
        Element *shared = (Element *)(staged_line(l, K_MAJOR, BYTES, line)) + along;
        const bool inside = line < l.count && along < l.length;
        if constexpr (LOAD)
            *shared = inside ? *global : 0;
        else if (inside)
            *global = *shared;
    }
}

template <bool LOAD>
FV_DEVICE void move_floats(const tile_lines &l) {
    if (l.dtype == FV_FLOAT32)
        l.k_major ? move_lines<LOAD, uint32_t, true>(l) : move_lines<LOAD, uint32_t, false>(l);
    else
        l.k_major ? move_lines<LOAD, uint16_t, true>(l) : move_lines<LOAD, uint16_t, false>(l);
}

/* For the whole block. */
FV_DEVICE void clear_lines(const tile_lines &l) {
    __syncthreads();
    for (int i = (int)threadIdx.x; i < staged_bytes(l.dtype) / PIECE; i += THREADS)
        ((uint4 *)(fv_shared_memory() + l.staged))[i] = make_uint4(0, 0, 0, 0);
    __syncthreads();
}

FV_DEVICE int own_row() { return (int)(threadIdx.x / RUNS_IN_ROW); }
FV_DEVICE int own_k() { return (int)(threadIdx.x % RUNS_IN_ROW * RUN); }

/* The bits of the thread's run, packed as they would be in memory along k. */
template <bool READ, typename Element>
FV_DEVICE void move_along(uint32_t (&words)[RUN * sizeof(Element) / 4], char *first) {
    uint4 *pieces = (uint4 *)first;
#pragma unroll
    for (int i = 0; i < RUN * (int)sizeof(Element) / 4; i += 4) {
        if constexpr (READ) {
            const uint4 piece = pieces[i / 4];
            words[i] = piece.x, words[i + 1] = piece.y, words[i + 2] = piece.z, words[i + 3] = piece.w;
        } else {
            pieces[i / 4] = make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
        }
    }
}

/* Where the thread's runs lie in shared memory, a turn after another. */
struct staged_runs {
    int at, step;
    int32_t dtype;
    bool along; /* a line */
};

/* In a SWAPPED tile the lines are the rows. Across lines, 16-bit numbers are READ as matrices, of which
 * number m has lines 2 m and 2 m + 1 of each run. */
template <bool READ, bool SWAPPED = false>
FV_DEVICE staged_runs runs_in(const tile_lines &l, int bytes) {
    const int lane = (int)(threadIdx.x % 32), row = own_row();
    if (SWAPPED || l.k_major)
        return {l.staged + line_start(!SWAPPED, bytes, row) + own_k() * bytes,
                line_start(!SWAPPED, bytes, ROWS_AT_ONCE), l.dtype, true};
    const bool matrices = READ && bytes == 2;
    const int line = matrices ? lane % 8 / 2 * RUN + lane / 8 * 2 + lane % 2 : own_k();
    return {l.staged + line_start(false, bytes, line) + (matrices ? row & -8 : row) * bytes,
            ROWS_AT_ONCE * bytes, l.dtype, false};
}

/* The run that lies `k` values further along its line. */
template <bool READ, typename Element>
FV_DEVICE void move_run(uint32_t (&words)[RUN * sizeof(Element) / 4], const staged_runs &s, int k = 0) {
    constexpr int BYTES = sizeof(Element), IN_WORD = 4 / BYTES;
    char *first = fv_shared_memory() + s.at;
    if (s.along) return move_along<READ, Element>(words, first + k * BYTES);
    if constexpr (READ && BYTES == 2) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            fv_load_matrices<true>(*(uint32_t(*)[4])(words + 4 * half),
                                   fv_shared_address(first) + line_start(false, BYTES, 8 * half));
    } else {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            Element *element = (Element *)(first + line_start(false, BYTES, i));
            if constexpr (READ)
                words[i] = *element;
            else
                *element = (Element)(words[i / IN_WORD] >> i % IN_WORD * 8 * BYTES);
        }
    }
}

template <int TYPE>
FV_DEVICE void widen(float (&run)[RUN], const uint32_t (&pairs)[RUN / 2]) {
#pragma unroll
    for (int i = 0; i < RUN; i += 2) {
        const float2 pair = fv_unpack<TYPE>(pairs[i / 2]);
        run[i] = pair.x, run[i + 1] = pair.y;
    }
}

template <int TYPE>
FV_DEVICE void narrow(uint32_t (&pairs)[RUN / 2], const float (&run)[RUN]) {
#pragma unroll
    for (int i = 0; i < RUN; i += 2) pairs[i / 2] = fv_pack<TYPE>(run[i], run[i + 1]);
}

/* Of a run of 16-bit numbers, as the bits of a float32. */
template <int TYPE>
FV_DEVICE uint32_t largest_of(const uint32_t (&pairs)[RUN / 2]) {
    auto both = __habs2(fv_pair<TYPE>(pairs[0]));
#pragma unroll
    for (int i = 1; i < RUN / 2; i++) both = __hmax2_nan(both, __habs2(fv_pair<TYPE>(pairs[i])));
    return fv_bits_of(fv_unpack<TYPE>(fv_pair_bits<TYPE>(__hmax2_nan(both, __lowhigh2highlow(both)))).x);
}

FV_DEVICE uint32_t largest_of(const float (&run)[RUN]) {
    /* As integers, the largest positive number wins with a sign, and the largest negative one without. */
    int32_t positive = 0;
    uint32_t negative = 0;
#pragma unroll
    for (const float x : run)
        positive = max(positive, (int32_t)fv_bits_of(x)), negative = max(negative, fv_bits_of(x));
    return max((uint32_t)positive, negative & 0x7fffffffu);
}

/* If it is MEASURED, gives the bits of the run's largest magnitude. */
template <bool MEASURED>
FV_DEVICE uint32_t read_run(float (&run)[RUN], const staged_runs &s, int k = 0) {
    if (s.dtype == FV_FLOAT32) {
        uint32_t words[RUN];
        move_run<true, uint32_t>(words, s, k);
#pragma unroll
        for (int i = 0; i < RUN; i++) run[i] = fv_float_of(words[i]);
        return MEASURED ? largest_of(run) : 0;
    }
    uint32_t pairs[RUN / 2];
    move_run<true, uint16_t>(pairs, s, k);
    if (s.dtype == FV_BFLOAT16)
        return widen<FV_BFLOAT16>(run, pairs), MEASURED ? largest_of<FV_BFLOAT16>(pairs) : 0;
    return widen<FV_FLOAT16>(run, pairs), MEASURED ? largest_of<FV_FLOAT16>(pairs) : 0;
}

FV_DEVICE void write_run(const float (&run)[RUN], const staged_runs &s) {
    if (s.dtype == FV_FLOAT32) {
        uint32_t words[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++) words[i] = fv_bits_of(run[i]);
        return move_run<false, uint32_t>(words, s);
    }
    uint32_t pairs[RUN / 2];
    s.dtype == FV_BFLOAT16 ? narrow<FV_BFLOAT16>(pairs, run) : narrow<FV_FLOAT16>(pairs, run);
    move_run<false, uint16_t>(pairs, s);
}
