/* How a team reads a row: a step at a time, in chunks of four consecutive elements.
 *
 * Warp w has the w-th run of 128 * CHUNKS elements of a step. In that run, chunk c of lane l starts at
 * element 128 * c + 4 * l, so each access by a warp is contiguous. Bit 4 * c + i of a mask stands for element
 * i of the thread's chunk c. */
#pragma once

#include "gpu/select/team.cuh"
#include "gpu/tile/number.cuh"
#include "rules/slots.h"

/* A step over scores. */
enum { FV_STEP_CHUNKS = 4, FV_STEP_VALUES = 4 * FV_STEP_CHUNKS, FV_WARP_STEP = 32 * FV_STEP_VALUES };

/* Where in a step this thread's first element lies. */
template <int CHUNKS, int WARPS>
FV_DEVICE int fv_step_start(const fv_team<WARPS> &team) {
    return team.thread / 32 * 128 * CHUNKS + team.thread % 32 * 4;
}

/* How far a thread's element lies from its first. */
FV_DEVICE constexpr int fv_step_offset(int element) { return element / 4 * 128 + element % 4; }

/* Which of a thread's elements lie in the range, when its first is number `first`. */
template <int CHUNKS>
FV_DEVICE uint32_t fv_step_mask(int first, fv_range range) {
    if (first >= range.start && first + fv_step_offset(4 * CHUNKS - 1) < range.end)
        return (1u << 4 * CHUNKS) - 1;
    uint32_t mask = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        int low = min(max(range.start - first - 128 * c, 0), 4);
        int high = min(max(range.end - first - 128 * c, 0), 4);
        mask |= ((1u << high) - (1u << low)) << 4 * c;
    }
    return mask;
}

/* Numbers the team's masked elements in order. Gives how many come before each chunk, and returns the total.
 */
template <int CHUNKS, int WARPS>
FV_DEVICE int fv_step_number(fv_team<WARPS> &team, uint32_t mask, int (&before)[CHUNKS]) {
    /* A warp has at most 128 elements in a chunk, so one scan sums four chunks' counts as bytes. */
    uint32_t counts = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) counts += (uint32_t)__popc(mask & 15u << 4 * c) << 8 * c;
    fv_sums lanes = fv_warp_sums(counts);
    uint32_t total = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        before[c] = (int)(total + (lanes.before >> 8 * c & 255));
        total += lanes.total >> 8 * c & 255;
    }
    fv_sums warps = fv_team_sums(team, total);
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) before[c] += (int)warps.before;
    return (int)warps.total;
}

/* Numbers of float32 or a 16-bit type. Number i is element i / 4 * pitch + i % 4 of a strided vector. */
typedef struct {
    const char *data;
    int64_t stride;
    int32_t dtype, pitch;
    bool dense; /* contiguous, with aligned chunks */
} fv_strand;

FV_RULE fv_strand fv_make_strand(const void *data, int32_t dtype, int64_t stride, int32_t pitch) {
    bool aligned = ((uintptr_t)data & (4 * fv_dtype_bytes(dtype) - 1)) == 0;
    return {(const char *)data, stride, dtype, pitch, stride == 1 && pitch == 4 && aligned};
}

/* Starts to load a thread's masked elements, from number `first`, a multiple of 4. They stay as bits, so that
 * nothing waits for them until fv_step_floats. */
FV_DEVICE void fv_step_load(uint32_t (&bits)[FV_STEP_VALUES], const fv_strand &from, int first,
                            uint32_t mask) {
    bool wide = from.dtype == FV_FLOAT32;
    if (__builtin_expect(from.dense && mask == (1u << FV_STEP_VALUES) - 1, 1)) {
        /* Where the type is known only at run time, the later loads wait for the earlier even if they are
         * skipped. */
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES && !wide; i += 4) {
            uint2 four = __ldg((const uint2 *)((const uint16_t *)from.data + first + fv_step_offset(i)));
            memcpy(&bits[i], &four, sizeof four);
        }
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES && wide; i += 4) {
            uint4 four = __ldg((const uint4 *)((const uint32_t *)from.data + first + fv_step_offset(i)));
            memcpy(&bits[i], &four, sizeof four);
        }
        return;
    }
    if (mask == 0) return;
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++) {
        uint32_t element = ((uint32_t)first / 4 + i / 4 * 32) * from.pitch + i % 4;
        bits[i] = 0;
        if (mask >> i & 1 && !wide) bits[i] = __ldg((const uint16_t *)from.data + element * from.stride);
        if (mask >> i & 1 && wide) bits[i] = __ldg((const uint32_t *)from.data + element * from.stride);
    }
    if (wide) return;
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i += 4) {
        bits[i] |= bits[i + 1] << 16;
        bits[i + 1] = bits[i + 2] | bits[i + 3] << 16;
    }
}

template <int TYPE>
FV_DEVICE void fv_step_unpack(float (&values)[FV_STEP_VALUES], const uint32_t (&bits)[FV_STEP_VALUES]) {
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i += 2) {
        float2 pair = fv_unpack<TYPE>(bits[i / 4 * 4 + i % 4 / 2]);
        values[i] = pair.x, values[i + 1] = pair.y;
    }
}

FV_DEVICE void fv_step_floats(float (&values)[FV_STEP_VALUES], const uint32_t (&bits)[FV_STEP_VALUES],
                              int32_t dtype) {
    if (dtype == FV_BFLOAT16) return fv_step_unpack<FV_BFLOAT16>(values, bits);
    if (dtype == FV_FLOAT16) return fv_step_unpack<FV_FLOAT16>(values, bits);
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++) values[i] = __uint_as_float(bits[i]);
}
